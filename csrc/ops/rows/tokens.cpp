#include "ops/rows/tokens.h"

namespace minite {
namespace {

Logits logits_of(const at::Tensor& logits) {
  return {logits.size(0), logits.size(1), pointer<Bf16>(logits)};
}

}  // namespace

at::Tensor embed(const Engine& engine, const at::Tensor& table, const at::Tensor& tokens) {
  at::Tensor out = allocate({tokens.size(0), table.size(1)}, at::kBFloat16, engine.device);
  engine.kernels->tokens.embed({.rows = tokens.size(0),
                                .width = table.size(1),
                                .table = pointer<Bf16>(table),
                                .tokens = pointer<int32_t>(tokens),
                                .out = pointer<Bf16>(out)},
                               engine.stream());
  return out;
}

Scores score(const Engine& engine, const at::Tensor& logits, const at::Tensor& tokens,
             float temperature) {
  const auto column = [&] { return allocate({logits.size(0)}, at::kFloat, engine.device); };
  Scores scores{column(), column(), column()};
  engine.kernels->tokens.score({.logits = logits_of(logits),
                                .temperature = temperature,
                                .tokens = pointer<int32_t>(tokens),
                                .log_probs = pointer<float>(scores.log_probs),
                                .entropy = pointer<float>(scores.entropy),
                                .log_sum_exp = pointer<float>(scores.log_sum_exp)},
                               engine.stream());
  return scores;
}

void score_backward(const Engine& engine, const ScoreBackwardInput& input,
                    const at::Tensor& grad_logits) {
  engine.kernels->backward.score({.logits = logits_of(input.logits),
                                  .temperature = input.temperature,
                                  .tokens = pointer<int32_t>(input.tokens),
                                  .log_sum_exp = pointer<float>(input.log_sum_exp),
                                  .grad_log_probs = pointer<float>(input.grad_log_probs),
                                  .grad_logits = pointer<Bf16>(grad_logits)},
                                 engine.stream());
}

}  // namespace minite
