#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace minite::objective {

// Below this gap a token is in the deep tail: the learner finds it 400 times less likely.
constexpr double kDeepGap = -6;

// Responses laid end to end.
struct Gaps {
  at::Tensor gap;                  // [tokens], learner minus sampler
  std::optional<at::Tensor> mask;  // [tokens]; a masked token keeps its place but does not count
  at::Tensor lengths;              // [responses]
  at::Tensor advantages;           // [responses]
};

using Figures = std::vector<std::pair<std::string, double>>;

// The figures that docs/diagnosis.md defines. A share of nothing is 0, and one gap that is not
// finite makes the sizes and quantiles NaN. `tail_threshold` defaults to the 5% quantile.
Figures gap_statistics(const Gaps& gaps, std::optional<double> tail_threshold);

}  // namespace minite::objective
