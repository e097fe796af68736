#include "kernels/cuda/hopper/bf16_weights.cuh"
#include "kernels/cuda/hopper/dispatch.cuh"

namespace minite::cuda {

template void dispatch_gemm<Bf16Weights>(const GemmArgs&, Stream);
template void dispatch_grouped_gemm<Bf16Weights>(const GroupedGemmArgs&, Stream);

}  // namespace minite::cuda
