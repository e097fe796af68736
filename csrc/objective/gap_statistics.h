#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <utility>
#include <vector>

namespace minite::objective {

// Below this gap a token is in the deep tail: the learner finds it 400 times less likely.
constexpr double kDeepGap = -6;

// Named figures on the gap, learner minus sampler, from one log-prob a token on each side. With
// no tokens they are all zero.
std::vector<std::pair<std::string, double>> gap_statistics(const at::Tensor& learner_log_probs,
                                                           const at::Tensor& sampler_log_probs);

}  // namespace minite::objective
