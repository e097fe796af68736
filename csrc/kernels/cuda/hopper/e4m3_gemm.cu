#include "kernels/cuda/hopper/dense_weights.cuh"
#include "kernels/cuda/hopper/dispatch.cuh"

namespace minite::cuda {

template void dispatch_gemm<E4M3Weights>(const GemmArgs&, Stream);
template void dispatch_grouped_gemm<E4M3Weights>(const GroupedGemmArgs&, Stream);

}  // namespace minite::cuda
