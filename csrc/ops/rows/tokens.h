// The token kernels on dense tensors. See kernels/token_kernels.h.
#pragma once

#include "ops/runtime/engine.h"
#include "ops/runtime/tensors.h"

namespace minite {

at::Tensor embed(const Engine& engine, const at::Tensor& table, const at::Tensor& tokens);

// FP32 [rows] each.
struct Scores {
  at::Tensor log_probs;
  at::Tensor entropy;
  at::Tensor log_sum_exp;
};

Scores score(const Engine& engine, const at::Tensor& logits, const at::Tensor& tokens,
             float temperature);

struct ScoreBackwardInput {
  at::Tensor logits;
  at::Tensor tokens;
  float temperature;
  at::Tensor log_sum_exp;
  at::Tensor grad_log_probs;
};

// `grad_logits` may be the logits.
void score_backward(const Engine& engine, const ScoreBackwardInput& input,
                    const at::Tensor& grad_logits);

}  // namespace minite
