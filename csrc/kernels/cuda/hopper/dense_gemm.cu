#include "kernels/cuda/hopper/dispatch.cuh"

namespace minite::cuda {

void dense_gemm(const GemmArgs& args, Stream stream) { dispatch_gemm<DenseWeights>(args, stream); }

}  // namespace minite::cuda
