#include "kernels/cuda/hopper/dispatch.cuh"

namespace minite::cuda {

void packed_gemm(const GemmArgs& args, Stream stream) {
  dispatch_gemm<PackedWeights>(args, stream);
}

}  // namespace minite::cuda
