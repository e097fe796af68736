#include "kernels/cuda/hopper/dispatch.cuh"

namespace minite::cuda {

void gemm_by_expert(const GroupedGemmArgs& args, Stream stream) {
  if (args.gemm.n % 8 != 0) {
    throw std::invalid_argument(
        "the hopper back end needs each expert's output features to be a multiple of 8, got " +
        std::to_string(args.gemm.n) + "; choose backend=tensor_core");
  }
  args.gemm.format.weights == NumberFormat::kBf16
      ? dispatch_grouped_gemm<DenseWeights>(args, stream)
      : dispatch_grouped_gemm<PackedWeights>(args, stream);
}

}  // namespace minite::cuda
