#pragma once

#include <ATen/core/Tensor.h>

namespace minite::objective {

// GRPO's advantages. `rewards` is [prompts, responses]; each row is centred and divided by its
// sample standard deviation. A row of equal rewards gives exact zeros.
at::Tensor group_advantages(const at::Tensor& rewards);

}  // namespace minite::objective
