#include "objective/gap_statistics.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

namespace minite::objective {
namespace {

constexpr double kSmallGap = 0.05;
constexpr int64_t kTailSegment = 64;
constexpr double kHeavySegment = 0.1;
constexpr double kTopSegments = 0.05;

double share(double part, double whole) { return whole > 0 ? part / whole : 0; }

at::Tensor on_host(const at::Tensor& values, at::ScalarType dtype) {
  return values.detach().cpu().to(dtype).contiguous();
}

// Checked copies in host memory, walked in segments.
class HostGaps {
 public:
  explicit HostGaps(const Gaps& gaps)
      : gap_(on_host(gaps.gap, at::kFloat)),
        mask_(gaps.mask ? on_host(*gaps.mask, at::kBool) : gap_.new_ones(gap_.sizes(), at::kBool)),
        lengths_(on_host(gaps.lengths, at::kLong)),
        advantages_(on_host(gaps.advantages, at::kDouble)) {
    TORCH_CHECK_VALUE(gap_.dim() == 1 && mask_.sizes() == gap_.sizes(),
                      "gap_statistics: the log-probs and the mask must be vectors of one length, ",
                      "got shapes ", gap_.sizes(), " and ", mask_.sizes());
    TORCH_CHECK_VALUE(lengths_.dim() == 1 && advantages_.sizes() == lengths_.sizes(),
                      "gap_statistics: lengths and advantages must be vectors of one length, got ",
                      "shapes ", lengths_.sizes(), " and ", advantages_.sizes());
    const bool in_range = lengths_.ge(0).logical_and(lengths_.le(gap_.numel())).all().item<bool>();
    TORCH_CHECK_VALUE(in_range && lengths_.sum().item<int64_t>() == gap_.numel(),
                      "gap_statistics: lengths must add up to the ", gap_.numel(), " tokens");
  }

  [[nodiscard]] int64_t size() const { return gap_.numel(); }

  // Calls visit(advantage, gaps of the unmasked tokens) for each segment that has some.
  template <typename Visit>
  void for_each_segment(const Visit& visit) const {
    const auto* gap = gap_.const_data_ptr<float>();
    const auto* mask = mask_.const_data_ptr<bool>();
    const auto* lengths = lengths_.const_data_ptr<int64_t>();
    const auto* advantages = advantages_.const_data_ptr<double>();
    std::array<float, kTailSegment> valid{};
    int64_t token = 0;
    for (int64_t response = 0; response < lengths_.numel(); ++response) {
      const int64_t end = token + lengths[response];
      while (token < end) {
        size_t count = 0;
        for (const int64_t stop = std::min(token + kTailSegment, end); token < stop; ++token) {
          if (mask[token]) valid[count++] = gap[token];
        }
        if (count > 0) visit(advantages[response], std::span<const float>(valid.data(), count));
      }
    }
  }

 private:
  at::Tensor gap_;
  at::Tensor mask_;
  at::Tensor lengths_;
  at::Tensor advantages_;
};

// Appends sizes and quantiles, and returns the 5% quantile.
double describe_sizes(const HostGaps& gaps, Figures& figures) {
  std::vector<float> all;
  all.reserve(gaps.size());
  gaps.for_each_segment([&](double, std::span<const float> segment) {
    all.insert(all.end(), segment.begin(), segment.end());
  });
  double sum = 0, sum_abs = 0, max_abs = 0, num_small = 0, num_deep = 0;
  for (const double gap : all) {
    sum += gap;
    sum_abs += std::abs(gap);
    max_abs = std::max(max_abs, std::abs(gap));
    num_small += std::abs(gap) < kSmallGap ? 1 : 0;
    num_deep += gap < kDeepGap ? 1 : 0;
  }
  const auto count = static_cast<double>(all.size());
  const bool finite = std::isfinite(sum_abs);
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  // The smallest value that at least `level` of them do not exceed.
  const auto quantile = [&](double level) -> double {
    if (all.empty() || !finite) return finite ? 0 : kNan;
    const auto at = all.begin() + static_cast<int64_t>(std::ceil(level * count)) - 1;
    std::nth_element(all.begin(), at, all.end());
    return *at;
  };
  const double p05 = quantile(0.05);
  figures.insert(figures.end(), {{"tokens", count},
                                 {"mean", share(sum, count)},
                                 {"mean_abs", share(sum_abs, count)},
                                 {"max_abs", finite ? max_abs : kNan},
                                 {"p01", quantile(0.01)},
                                 {"p05", p05},
                                 {"p50", quantile(0.5)},
                                 {"p95", quantile(0.95)},
                                 {"p99", quantile(0.99)},
                                 {"share_small", share(num_small, count)},
                                 {"share_deep", share(num_deep, count)}});
  return p05;
}

void describe_quadrants(const HostGaps& gaps, Figures& figures) {
  double q1 = 0, q2 = 0, q3 = 0, q4 = 0;
  gaps.for_each_segment([&](double advantage, std::span<const float> segment) {
    const auto above = std::count_if(segment.begin(), segment.end(), [](float g) { return g > 0; });
    const auto below = std::count_if(segment.begin(), segment.end(), [](float g) { return g < 0; });
    (advantage > 0 ? q1 : q4) += std::abs(advantage) * static_cast<double>(above);
    (advantage > 0 ? q2 : q3) += std::abs(advantage) * static_cast<double>(below);
  });
  figures.insert(figures.end(),
                 {{"q1", q1}, {"q2", q2}, {"q3", q3}, {"q4", q4}, {"asymmetry", share(q3, q1)}});
}

void describe_tail(const HostGaps& gaps, double threshold, Figures& figures) {
  std::vector<std::pair<double, double>> segments;  // the share of tail tokens, and their number
  double num_tokens = 0, num_tail = 0, num_heavy = 0;
  gaps.for_each_segment([&](double advantage, std::span<const float> segment) {
    if (!(advantage < 0)) return;
    const auto tail = static_cast<double>(
        std::count_if(segment.begin(), segment.end(), [&](float g) { return g < threshold; }));
    const auto size = static_cast<double>(segment.size());
    segments.emplace_back(tail / size, tail);
    num_tokens += size;
    num_tail += tail;
    num_heavy += tail / size > kHeavySegment ? 1 : 0;
  });
  const auto num_segments = static_cast<double>(segments.size());
  const auto top_end =
      segments.begin() + static_cast<int64_t>(std::ceil(kTopSegments * num_segments));
  std::nth_element(segments.begin(), top_end, segments.end(), std::greater<>());
  double num_in_top = 0;
  for (auto segment = segments.begin(); segment != top_end; ++segment) {
    num_in_top += segment->second;
  }
  figures.insert(figures.end(), {{"tail_threshold", threshold},
                                 {"tail_share", share(num_tail, num_tokens)},
                                 {"tail_segments", share(num_heavy, num_segments)},
                                 {"tail_concentration", share(num_in_top, num_tail)}});
}

}  // namespace

Figures gap_statistics(const Gaps& gaps, std::optional<double> tail_threshold) {
  const HostGaps host(gaps);
  Figures figures;
  const double p05 = describe_sizes(host, figures);
  describe_quadrants(host, figures);
  describe_tail(host, tail_threshold.value_or(p05), figures);
  return figures;
}

}  // namespace minite::objective
