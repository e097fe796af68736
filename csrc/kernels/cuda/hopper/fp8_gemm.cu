#include "kernels/cuda/hopper/dispatch.cuh"
#include "kernels/cuda/hopper/fp8_weights.cuh"

namespace minite::cuda {

template void dispatch_gemm<Fp8Weights>(const GemmArgs&, Stream);
template void dispatch_grouped_gemm<Fp8Weights>(const GroupedGemmArgs&, Stream);

}  // namespace minite::cuda
