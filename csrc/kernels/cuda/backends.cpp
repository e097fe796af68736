#include "kernels/cuda/families.h"

namespace minite {
namespace {

Backend assemble(const char* name, const GemmBackend& gemm, const AttentionKernels& attention,
                 AttendBackward attend_backward = nullptr,
                 const ExpertGradientKernels* expert_gradients = nullptr) {
  return {name,
          gemm,
          cuda::format_kernels(),
          attention,
          cuda::token_kernels(),
          cuda::backward_kernels(),
          cuda::routing_kernels(),
          attend_backward,
          expert_gradients};
}

}  // namespace

const Backend& hopper_backend() {
  static const Backend backend = assemble("hopper", cuda::hopper_gemm(), cuda::hopper_attention(),
                                          cuda::attend_backward, &cuda::hopper_expert_gradients());
  return backend;
}

const Backend& tensor_core_backend() {
  static const Backend backend =
      assemble("tensor_core", cuda::tensor_core_gemm(), cuda::portable_attention());
  return backend;
}

const Backend& blackwell_backend() {
  static const Backend backend =
      assemble("blackwell", cuda::blackwell_gemm(), cuda::portable_attention());
  return backend;
}

}  // namespace minite
