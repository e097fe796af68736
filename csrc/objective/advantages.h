#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace minite::objective {

// A reward less its group's mean, and then: divided by the sample standard deviation (GRPO), left
// as it is (Dr. GRPO), or with the mean taken over the other responses alone (RLOO).
enum class Estimator : uint8_t { kGrpo, kDrGrpo, kRloo };

// `rewards` is [prompts, responses]. A row of equal rewards gives exact zeros.
at::Tensor group_advantages(const at::Tensor& rewards, Estimator estimator);

// The TRIAGE release's option: damps the negative advantages of the update's longest responses, and
// centres each group again. `lengths` is [prompts, responses], as `advantages` is, and
// `update_lengths` has those of the whole update.
at::Tensor balance_lengths(const at::Tensor& advantages, const at::Tensor& lengths,
                           const at::Tensor& update_lengths);

}  // namespace minite::objective
