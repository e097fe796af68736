// Instantiated for each kind of weight in a file of its own, so that they compile side by side.
#pragma once

#include "kernels/gemm_backend.h"

namespace minite::cuda {

template <typename Weights>
void dispatch_gemm(const GemmArgs& args, Stream stream);

template <typename Weights>
void dispatch_grouped_gemm(const GroupedGemmArgs& args, Stream stream);

}  // namespace minite::cuda
