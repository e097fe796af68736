#include "kernels/cpu/tuned/families.h"

MINITE_SIMD_BEGIN

const Backend& backend() {
  static const Backend kernels{
      "cpu",           gemm_backend(),     format_kernels(), attention_kernels(),
      token_kernels(), backward_kernels(), routing_kernels()};
  return kernels;
}

MINITE_SIMD_END
