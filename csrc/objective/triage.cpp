#include "objective/triage.h"

#include <ATen/ops/constant_pad_nd.h>

#include "objective/gap_statistics.h"

namespace minite::objective {
namespace {

constexpr double kMildGap = -0.5;
constexpr double kMildWeight = 0.3;
constexpr double kSevereGap = -1.5;
constexpr double kSevereWeight = 0.1;
constexpr double kTailTokensForSevere = 2;
constexpr double kRepairMargin = 0.03;
constexpr double kRepairBetaSquared = 0.0005;

// A segment longer than the rows is the same as one of their length, and needs no padding.
int64_t fit_segment(const at::Tensor& values, int64_t segment) {
  return std::max<int64_t>(std::min(segment, values.size(1)), 1);
}

// [responses, tokens] to [responses, segments]. The last segment may be short.
at::Tensor segment_sums(const at::Tensor& values, int64_t segment) {
  const int64_t length = fit_segment(values, segment);
  const int64_t num_segments = (values.size(1) + length - 1) / length;
  return at::constant_pad_nd(values, {0, num_segments * length - values.size(1)})
      .reshape({values.size(0), num_segments, length})
      .sum(2);
}

at::Tensor segment_means(const at::Tensor& values, const at::Tensor& valid, int64_t segment) {
  return segment_sums(values, segment).div(segment_sums(valid, segment).clamp_min(1));
}

}  // namespace

at::Tensor gate_weights(const at::Tensor& gap, const at::Tensor& advantages,
                        const at::Tensor& valid, int64_t segment, GateScope scope) {
  const at::Tensor mean = segment_means(gap, valid, segment);
  const at::Tensor by_mean = mean.new_ones(mean.sizes())
                                 .masked_fill_(mean.lt(kMildGap), kMildWeight)
                                 .masked_fill_(mean.lt(kSevereGap), kSevereWeight);
  const at::Tensor by_tail = segment_sums(gap.lt(kDeepGap), segment)
                                 .to(gap.scalar_type())
                                 .div(kTailTokensForSevere)
                                 .clamp_max(1)
                                 .mul(kSevereWeight - 1)
                                 .add(1);
  const at::Tensor by_token = by_mean.minimum(by_tail)
                                  .unsqueeze(2)
                                  .expand({-1, -1, fit_segment(gap, segment)})
                                  .flatten(1)
                                  .narrow(1, 0, gap.size(1));
  const at::Tensor in_scope = scope == GateScope::kQ3 ? gap.lt(0) : valid;
  return by_token.where(in_scope.logical_and(advantages.lt(0)), valid.to(gap.scalar_type()));
}

at::Tensor repair_penalties(const at::Tensor& live_gap, const at::Tensor& advantages,
                            const at::Tensor& valid, int64_t segment, RepairScope scope) {
  const at::Tensor pulled =
      scope == RepairScope::kQ2 ? live_gap.where(live_gap.lt(0), live_gap.detach()) : live_gap;
  // An empty segment has mean 0, which is inside the margin and costs nothing.
  const at::Tensor squared_excess =
      segment_means(pulled, valid, segment).neg().sub(kRepairMargin).clamp_min(0).square();
  // The pseudo-Huber b^2 (sqrt(1 + q^2 / b^2) - 1), in a form that does not cancel for small q.
  const at::Tensor penalty =
      squared_excess.div(squared_excess.div(kRepairBetaSquared).add(1).sqrt().add(1));
  return scope == RepairScope::kWhole ? penalty : penalty.where(advantages.gt(0), 0);
}

at::Tensor count_segments(const at::Tensor& valid, int64_t segment) {
  return segment_sums(valid, segment).gt(0).sum();
}

}  // namespace minite::objective
