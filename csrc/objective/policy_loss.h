// The clipped policy loss of GRPO, and its corrections for a sampler that differs from the learner.
// docs/losses.md has the formulas. Everything works on whole batches and never waits for a device.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "objective/triage.h"

namespace minite::objective {

enum class Correction : uint8_t { kNone, kTis, kIcePop, kMaskedIs, kTriage };

// GSPO gives every token its response's geometric mean of the PPO ratio. CISPO clips the ratio as a
// weight on the log-prob, so that no token loses its gradient.
enum class Ratio : uint8_t { kToken, kGspo, kCispo };

// What a log-ratio is taken over: the token, its response's sum, or its response's mean.
enum class Level : uint8_t { kToken, kSequence, kGeometric };

// Whether every token or every response counts alike. kFixed, from Dr. GRPO, counts tokens alike
// with a divisor that does not follow the responses' lengths.
enum class Reduction : uint8_t { kToken, kResponse, kFixed };

struct Interval {
  double low;
  double high;
};

struct LossOptions {
  Correction correction;
  Ratio ratio;
  Reduction reduction;
  double fixed_length;
  Interval clip;     // of the PPO ratio
  double dual_clip;  // its upper bound where the advantage is negative; infinite for none
  double entropy_weight;
  Level weight_level;
  Interval weight_bounds;  // of the importance weight
  double veto;             // kMaskedIs drops a response that has a token weight below this
  bool gate;               // the rest are kTriage's
  int64_t gate_segment;
  GateScope gate_scope;
  double repair_weight;
  int64_t repair_segment;
  RepairScope repair_scope;
};

// What is known before the update. All but `advantages` ([responses]) are [responses, tokens], and
// may hold anything, even NaN, where `mask` is zero.
struct Rollouts {
  at::Tensor old_log_probs;
  at::Tensor sampler_log_probs;
  at::Tensor advantages;
  at::Tensor mask;
};

// What the weights being trained give, [responses, tokens]. Only these get gradients.
struct Live {
  at::Tensor log_probs;
  at::Tensor entropy;  // needed only with an entropy_weight
};

struct Loss {
  at::Tensor loss;
  at::Tensor clipped_tokens;
  at::Tensor gated_tokens;
  at::Tensor repaired_segments;
};

// The loss's three divisors, as float64: token weight, non-empty responses and repair segments.
// Those of micro-batches, or of ranks, add up to those of the whole update.
at::Tensor loss_normalizers(const Rollouts& rollouts, const LossOptions& options);

// What the correction multiplies each token's loss by, TRIAGE's gate included; 0 at padding.
at::Tensor token_weights(const Rollouts& rollouts, const LossOptions& options);

// Each token's estimate of the KL divergence from the policy to a reference, e^x - x - 1 with
// x = reference - policy. It is never negative. Only `log_probs` gets a gradient.
at::Tensor kl_penalty(const at::Tensor& log_probs, const at::Tensor& reference_log_probs);

// Each token's (policy - teacher)^2 / 2. On the policy's own samples, its gradient is an unbiased
// estimate of that of KL(policy || teacher) at the token's position; kl_penalty's is not.
at::Tensor teacher_penalty(const at::Tensor& log_probs, const at::Tensor& teacher_log_probs);

// Given the whole update's `normalizers`, the losses of its micro-batches add up to its loss.
Loss policy_loss(const Live& live, const Rollouts& rollouts, const LossOptions& options,
                 const std::optional<at::Tensor>& normalizers);

}  // namespace minite::objective
