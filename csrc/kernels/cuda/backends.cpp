#include "kernels/cuda/families.h"

namespace minite {
namespace {

Backend with_gemm(const char* name, const GemmBackend& gemm) {
  return {name,
          gemm,
          cuda::format_kernels(),
          cuda::attention_kernels(),
          cuda::token_kernels(),
          cuda::backward_kernels(),
          cuda::routing_kernels()};
}

}  // namespace

const Backend& hopper_backend() {
  static const Backend backend = with_gemm("hopper", cuda::hopper_gemm());
  return backend;
}

const Backend& tensor_core_backend() {
  static const Backend backend = with_gemm("tensor_core", cuda::tensor_core_gemm());
  return backend;
}

const Backend& blackwell_backend() {
  static const Backend backend = with_gemm("blackwell", cuda::blackwell_gemm());
  return backend;
}

}  // namespace minite
