#include "objective/gap_statistics.h"

#include <algorithm>
#include <cmath>

namespace minite::objective {
namespace {

constexpr double kSmallGap = 0.05;

at::Tensor to_host(const at::Tensor& values) { return values.detach().cpu().to(at::kDouble); }

// The smallest value that at least `share` of them do not exceed.
double quantile(const at::Tensor& values, double share) {
  const auto rank = static_cast<int64_t>(std::ceil(share * static_cast<double>(values.numel())));
  return std::get<0>(values.kthvalue(std::max<int64_t>(rank, 1))).item<double>();
}

}  // namespace

std::vector<std::pair<std::string, double>> gap_statistics(const at::Tensor& learner_log_probs,
                                                           const at::Tensor& sampler_log_probs) {
  TORCH_CHECK_VALUE(
      learner_log_probs.dim() == 1 && learner_log_probs.sizes() == sampler_log_probs.sizes(),
      "gap_statistics: both sides must be vectors of one length, got shapes ",
      learner_log_probs.sizes(), " and ", sampler_log_probs.sizes());
  at::Tensor gap = to_host(learner_log_probs).sub(to_host(sampler_log_probs));
  const auto num_tokens = static_cast<double>(gap.numel());
  if (gap.numel() == 0) gap = gap.new_zeros({1});
  const at::Tensor size = gap.abs();
  const auto mean = [](const at::Tensor& values) {
    return values.mean(at::kDouble).item<double>();
  };
  return {
      {"tokens", num_tokens},
      {"mean", mean(gap)},
      {"mean_abs", mean(size)},
      {"max_abs", size.max().item<double>()},
      {"p01", quantile(gap, 0.01)},
      {"p05", quantile(gap, 0.05)},
      {"share_large", mean(size.ge(kSmallGap))},
      {"share_deep", mean(gap.lt(kDeepGap))},
  };
}

}  // namespace minite::objective
