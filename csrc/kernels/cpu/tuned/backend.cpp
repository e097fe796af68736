#include "kernels/cpu/tuned/families.h"
#include "kernels/reference/families.h"

MINITE_SIMD_BEGIN

const Backend& backend() {
  static const Backend kernels{"cpu",
                               gemm_backend(),
                               format_kernels(),
                               reference::attention_kernels(),
                               reference::token_kernels(),
                               reference::backward_kernels()};
  return kernels;
}

MINITE_SIMD_END
