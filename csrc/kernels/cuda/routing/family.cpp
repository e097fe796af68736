#include "kernels/cuda/families.h"
#include "kernels/cuda/routing/entries.h"

namespace minite::cuda {
namespace {

class Routing final : public RoutingKernels {
 public:
  int64_t route_scratch_bytes(int64_t, int32_t num_experts, int32_t) const override {
    return cuda::route_scratch_bytes(num_experts);
  }

  void route(const RouteArgs& args, Stream stream) const override { cuda::route(args, stream); }

  void combine(const CombineArgs& args, Stream stream) const override {
    cuda::combine(args, stream);
  }

  void combine_backward(const CombineBackwardArgs& args, Stream stream) const override {
    cuda::combine_backward(args, stream);
  }
};

}  // namespace

const RoutingKernels& routing_kernels() {
  static const Routing kernels;
  return kernels;
}

}  // namespace minite::cuda
