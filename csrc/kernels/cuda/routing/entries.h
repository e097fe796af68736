// The routing kernels' entry points.
#pragma once

#include "kernels/routing_kernels.h"

namespace minite::cuda {

int64_t route_scratch_bytes(int32_t num_experts);
void route(const RouteArgs& args, Stream stream);
void combine(const CombineArgs& args, Stream stream);
void combine_backward(const CombineBackwardArgs& args, Stream stream);

}  // namespace minite::cuda
