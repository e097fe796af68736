#include "objective/policy_loss.h"

#include <ATen/ops/stack.h>

#include <cmath>
#include <utility>

namespace minite::objective {
namespace {

// Keeps the ratio finite in float32, where an infinity would turn a clipped token's zero gradient
// into NaN.
constexpr double kMaxLogRatio = 40;

enum Normalizer : uint8_t { kTokenWeight, kResponses, kRepairSegments, kNumNormalizers };

void check_per_token(const char* name, const at::Tensor& tensor, const at::Tensor& mask) {
  TORCH_CHECK_VALUE(tensor.sizes() == mask.sizes(), "policy_loss: ", name,
                    " must have the shape of mask, ", mask.sizes(), ", got ", tensor.sizes());
  TORCH_CHECK_VALUE(tensor.is_floating_point(), "policy_loss: ", name,
                    " must be floating point, got ", tensor.scalar_type());
  TORCH_CHECK_VALUE(tensor.device() == mask.device(), "policy_loss: ", name, " is on ",
                    tensor.device(), " but mask is on ", mask.device());
}

void check_sides(const char* op, const at::Tensor& ours, const at::Tensor& theirs) {
  TORCH_CHECK_VALUE(ours.sizes() == theirs.sizes(), op, ": both sides must have one shape, got ",
                    ours.sizes(), " and ", theirs.sizes());
}

void check(const Rollouts& rollouts, const LossOptions& options) {
  const at::Tensor& mask = rollouts.mask;
  const at::Tensor& advantages = rollouts.advantages;
  TORCH_CHECK_VALUE(mask.dim() == 2, "policy_loss: mask must be [responses, tokens], got shape ",
                    mask.sizes());
  check_per_token("old_log_probs", rollouts.old_log_probs, mask);
  check_per_token("sampler_log_probs", rollouts.sampler_log_probs, mask);
  TORCH_CHECK_VALUE(advantages.dim() == 1 && advantages.size(0) == mask.size(0),
                    "policy_loss: advantages must have one value for each of the ", mask.size(0),
                    " responses, got shape ", advantages.sizes());
  TORCH_CHECK_VALUE(advantages.device() == mask.device(), "policy_loss: advantages is on ",
                    advantages.device(), " but mask is on ", mask.device());
  TORCH_CHECK_VALUE(options.gate_segment > 0 && options.repair_segment > 0,
                    "policy_loss: gate_segment and repair_segment must be positive, got ",
                    options.gate_segment, " and ", options.repair_segment);
}

// The rollouts with padding wiped, in the type that the loss is computed in.
class Batch {
 public:
  Batch(const Rollouts& rollouts, const LossOptions& options, at::ScalarType dtype)
      : options_(options),
        dtype_(c10::promoteTypes(dtype, at::kFloat)),
        valid_(rollouts.mask.ne(0)),
        lengths_(valid_.sum(1, /*keepdim=*/true)),
        advantages_(rollouts.advantages.detach().to(dtype_).unsqueeze(1).where(lengths_.gt(0), 0)),
        old_(wipe(rollouts.old_log_probs.detach())),
        sampler_(wipe(rollouts.sampler_log_probs.detach())),
        gap_(old_.sub(sampler_)),
        weights_(
            is_triage() && options.gate
                ? gate_weights(gap_, advantages_, valid_, options.gate_segment, options.gate_scope)
                : valid_.to(dtype_)) {}

  [[nodiscard]] at::Tensor normalizers() const {
    return at::stack({weights_.sum(at::kDouble), lengths_.gt(0).sum(at::kDouble),
                      count_segments(valid_, options_.repair_segment).to(at::kDouble)});
  }

  [[nodiscard]] at::Tensor token_weights() const { return correct(weights_); }

  [[nodiscard]] Loss loss(const Live& given, const at::Tensor& normalizers) const {
    const at::Tensor live = wipe(given.log_probs);
    const auto [gains, clipped] = surrogate(live);
    at::Tensor terms = gains.mul(token_weights().mul(advantages_.neg()));
    if (options_.entropy_weight != 0) {
      terms = terms.sub(wipe(given.entropy).mul(weights_), options_.entropy_weight);
    }

    const at::Tensor divisors = nonzero(normalizers.to(valid_.device(), dtype_));
    at::Tensor loss = reduce(terms, divisors);
    at::Tensor repaired = lengths_.new_zeros({});
    if (is_triage() && options_.repair_weight != 0) {
      const at::Tensor penalties = repair_penalties(live.sub(sampler_), advantages_, valid_,
                                                    options_.repair_segment, options_.repair_scope);
      loss = loss.add(penalties.sum().div(divisors[kRepairSegments]), options_.repair_weight);
      repaired = penalties.gt(0).sum();
    }
    return {loss, clipped.logical_and(valid_).sum(), weights_.lt(1).logical_and(valid_).sum(),
            repaired};
  }

 private:
  [[nodiscard]] bool is_triage() const { return options_.correction == Correction::kTriage; }

  // A select, because a product with the mask would keep NaN.
  [[nodiscard]] at::Tensor wipe(const at::Tensor& values) const {
    return values.to(dtype_).where(valid_, 0);
  }

  // A sum over nothing is zero, and stays so whatever divides it.
  static at::Tensor nonzero(const at::Tensor& divisor) { return divisor.where(divisor.ne(0), 1); }

  [[nodiscard]] at::Tensor pool(const at::Tensor& log_ratio, Level level) const {
    if (level == Level::kToken) return log_ratio;
    const at::Tensor total = log_ratio.sum(1, /*keepdim=*/true);
    return level == Level::kSequence ? total : total.div(nonzero(lengths_));
  }

  // What each token's advantage multiplies, and whether a clip acted on it.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> surrogate(const at::Tensor& live) const {
    const Level level = options_.ratio == Ratio::kGspo ? Level::kGeometric : Level::kToken;
    const at::Tensor ratio = pool(live.sub(old_), level).clamp_max(kMaxLogRatio).exp();
    const at::Tensor fixed = ratio.detach();
    const at::Tensor bounded = fixed.clamp(options_.clip.low, options_.clip.high);
    if (options_.ratio == Ratio::kCispo) return {bounded.mul(live), bounded.ne(fixed)};
    const at::Tensor clipped = bounded.sub(fixed).mul(advantages_).lt(0);
    const at::Tensor gains = bounded.where(clipped, ratio);
    if (std::isinf(options_.dual_clip)) return {gains, clipped};
    const at::Tensor capped = fixed.gt(options_.dual_clip).logical_and(advantages_.lt(0));
    return {gains.masked_fill(capped, options_.dual_clip), clipped.logical_or(capped)};
  }

  [[nodiscard]] at::Tensor reduce(const at::Tensor& terms, const at::Tensor& divisors) const {
    if (options_.reduction == Reduction::kToken) return terms.sum().div(divisors[kTokenWeight]);
    const at::Tensor by_response = options_.reduction == Reduction::kFixed
                                       ? terms.sum(1).div(options_.fixed_length)
                                       : terms.sum(1).div(nonzero(weights_.sum(1)));
    return by_response.sum().div(divisors[kResponses]);
  }

  // Multiplies token weights by the correction's importance weights.
  [[nodiscard]] at::Tensor correct(const at::Tensor& weights) const {
    if (options_.correction == Correction::kNone) return weights;
    const auto [low, high] = options_.weight_bounds;
    const at::Tensor importance = pool(gap_, options_.weight_level).exp();
    if (options_.correction == Correction::kTis || is_triage()) {
      return weights.mul(importance.clamp(low, high));
    }
    at::Tensor kept = importance.ge(low).logical_and(importance.le(high));
    if (options_.correction == Correction::kMaskedIs) {
      kept = kept.logical_and(gap_.exp().ge(options_.veto).all(1, /*keepdim=*/true));
    }
    return weights.mul(importance.where(kept, 0));
  }

  LossOptions options_;
  at::ScalarType dtype_;
  at::Tensor valid_;
  at::Tensor lengths_;
  at::Tensor advantages_;
  at::Tensor old_;
  at::Tensor sampler_;
  at::Tensor gap_;
  at::Tensor weights_;  // zero at padding
};

}  // namespace

at::Tensor loss_normalizers(const Rollouts& rollouts, const LossOptions& options) {
  check(rollouts, options);
  return Batch(rollouts, options, rollouts.old_log_probs.scalar_type()).normalizers();
}

at::Tensor token_weights(const Rollouts& rollouts, const LossOptions& options) {
  check(rollouts, options);
  return Batch(rollouts, options, rollouts.old_log_probs.scalar_type()).token_weights();
}

at::Tensor kl_penalty(const at::Tensor& log_probs, const at::Tensor& reference_log_probs) {
  check_sides("kl_penalty", log_probs, reference_log_probs);
  const at::Tensor log_ratio = reference_log_probs.detach().sub(log_probs).clamp_max(kMaxLogRatio);
  return log_ratio.expm1().sub(log_ratio);
}

at::Tensor teacher_penalty(const at::Tensor& log_probs, const at::Tensor& teacher_log_probs) {
  check_sides("teacher_penalty", log_probs, teacher_log_probs);
  return log_probs.sub(teacher_log_probs.detach()).square().div(2);
}

Loss policy_loss(const Live& live, const Rollouts& rollouts, const LossOptions& options,
                 const std::optional<at::Tensor>& normalizers) {
  check(rollouts, options);
  check_per_token("log_probs", live.log_probs, rollouts.mask);
  if (options.entropy_weight != 0) {
    TORCH_CHECK_VALUE(live.entropy.defined(),
                      "policy_loss: entropy_weight needs each token's entropy: pass entropy=");
    check_per_token("entropy", live.entropy, rollouts.mask);
    TORCH_CHECK_VALUE(live.entropy.requires_grad() || !live.log_probs.requires_grad(),
                      "policy_loss: entropy has no gradient, so entropy_weight would do nothing. "
                      "Take it from model.score(..., entropy_gradient=True)");
  }
  TORCH_CHECK_VALUE(options.reduction != Reduction::kFixed || options.fixed_length > 0,
                    "policy_loss: reduction=fixed needs fixed_length, such as the most tokens "
                    "that a response may have");
  const Batch batch(rollouts, options, live.log_probs.scalar_type());
  if (!normalizers) return batch.loss(live, batch.normalizers());
  TORCH_CHECK_VALUE(normalizers->dim() == 1 && normalizers->size(0) == kNumNormalizers,
                    "policy_loss: normalizers must be the three numbers of loss_normalizers, got "
                    "shape ",
                    normalizers->sizes());
  return batch.loss(live, normalizers->detach());
}

}  // namespace minite::objective
