#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/reference/families.h"

namespace minite::reference {
namespace {

class Routing final : public RoutingKernels {
 public:
  [[nodiscard]] int64_t route_scratch_bytes(int64_t /*tokens*/, int32_t /*num_experts*/,
                                            int32_t /*top_k*/) const override {
    return 0;
  }

  void route(const RouteArgs& args, Stream /*stream*/) const override {
    choose_experts(args, 0, args.tokens);
    sort_rows(args);
  }

  void combine(const CombineArgs& args, Stream /*stream*/) const override {
    for (int64_t at = 0; at < args.tokens * args.width; ++at) {
      const int64_t first = at / args.width * args.top_k;
      float sum = args.addend != nullptr ? to_float(args.addend[at]) : 0.0F;
      for (int64_t choice = first; choice < first + args.top_k; ++choice) {
        const Bf16 value = args.x[args.rows[choice] * args.width + at % args.width];
        sum = std::fma(args.weights != nullptr ? args.weights[choice] : 1.0F, to_float(value), sum);
      }
      args.out[at] = to_bf16(sum);
    }
  }

  void combine_backward(const CombineBackwardArgs& args, Stream /*stream*/) const override {
    const CombineArgs& forward = args.forward;
    for (int64_t choice = 0; choice < forward.tokens * forward.top_k; ++choice) {
      double dot = 0;
      for (int64_t i = 0; i < forward.width; ++i) {
        const int64_t at = forward.rows[choice] * forward.width + i;
        const float grad = to_float(args.grad_out[choice / forward.top_k * forward.width + i]);
        dot += double{grad} * to_float(forward.x[at]);
        args.grad_x[at] = to_bf16(forward.weights[choice] * grad);
        if (args.amax != nullptr) *args.amax = max_magnitude(*args.amax, to_float(args.grad_x[at]));
      }
      args.grad_weights[choice] = static_cast<float>(dot);
    }
  }
};

// NaN ranks as the largest logit, which keeps the order total.
void pick_largest(std::span<const float> logits, std::span<int32_t> experts) {
  const auto rank = [&](int32_t id) { return std::isnan(logits[id]) ? INFINITY : logits[id]; };
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::partial_sort_copy(
      ids.begin(), ids.end(), experts.begin(), experts.end(),
      [&](int32_t a, int32_t b) { return rank(a) != rank(b) ? rank(a) > rank(b) : a < b; });
}

void weigh(std::span<const float> logits, std::span<const int32_t> experts, bool normalize,
           float* weights) {
  std::vector<float> own;
  for (const int32_t expert : experts) own.push_back(logits[expert]);
  const std::span<const float> rivals = normalize ? own : logits;
  const float largest = *std::max_element(rivals.begin(), rivals.end());
  const bool spoilt = std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); });
  float sum = spoilt ? NAN : 0.0F;
  for (const float logit : rivals) sum += std::exp(logit - largest);
  for (size_t j = 0; j < own.size(); ++j) weights[j] = std::exp(own[j] - largest) / sum;
}

}  // namespace

void choose_experts(const RouteArgs& args, int64_t first_token, int64_t end_token) {
  if (args.logits == nullptr) return;
  std::vector<float> logits(args.num_experts);
  for (int64_t token = first_token; token < end_token; ++token) {
    for (int32_t expert = 0; expert < args.num_experts; ++expert)
      logits[expert] = to_float(args.logits[token * args.num_experts + expert]);
    const std::span<int32_t> experts(args.experts + token * args.top_k, args.top_k);
    if (!args.given) pick_largest(logits, experts);
    weigh(logits, experts, args.normalize, args.weights + token * args.top_k);
  }
}

void sort_rows(const RouteArgs& args) {
  const int64_t choices = args.tokens * args.top_k;
  std::vector<int32_t> next(args.num_experts + 1);
  for (int64_t choice = 0; choice < choices; ++choice) ++next[args.experts[choice] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::ranges::copy(next, args.offsets);
  for (int64_t choice = 0; choice < choices; ++choice) {
    const int32_t row = next[args.experts[choice]]++;
    args.rows[choice] = row;
    args.sources[row] = static_cast<int32_t>(choice / args.top_k);
  }
}

const RoutingKernels& routing_kernels() {
  static const Routing kernels;
  return kernels;
}

}  // namespace minite::reference
