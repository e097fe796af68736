#include "kernels/reference/families.h"

namespace minite {

const Backend& reference_backend() {
  static const Backend backend{"reference",
                               reference::gemm_backend(),
                               reference::format_kernels(),
                               reference::attention_kernels(),
                               reference::token_kernels(),
                               reference::backward_kernels(),
                               reference::routing_kernels(),
                               reference::attend_backward};
  return backend;
}

}  // namespace minite
