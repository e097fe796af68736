// Block-scaled FP4 products for experts. cuBLASLt would want their sizes on the host.
#pragma once

#include "kernels/gemm_backend.h"

namespace minite::cuda::blackwell {

// One launch, which also gathers the rows. The operand and each expert's weight are in Layout.
void multiply_experts(const GroupedGemmArgs& args, Stream stream);

}  // namespace minite::cuda::blackwell
