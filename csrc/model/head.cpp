#include "model/head.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <utility>

#include "ops/rows/row_backward.h"
#include "ops/rows/tokens.h"
#include "ops/runtime/profile.h"

namespace minite {
namespace {

constexpr size_t kKeptChunks = 2;

// Where each chunk of rows starts, and where the last ends. Only the first can be short, so those
// that are kept hold all they can. On a GPU they are large, because each one reads and writes the
// head's whole FP32 gradient.
std::vector<int64_t> chunk_borders(const Decoder& decoder, int64_t rows) {
  constexpr int64_t kGranule = 128;
  const int64_t max_logits = decoder.engine.device.is_cuda() ? 640'000'000 : 64'000'000;
  const int64_t most =
      std::max<int64_t>(max_logits / decoder.config.vocab / kGranule, 1) * kGranule;
  std::vector<int64_t> borders{0};
  for (int64_t end = (rows - 1) % most + 1; end <= rows; end += most) borders.push_back(end);
  return borders;
}

Prepared chunk_of(const Prepared& input, int64_t first, int64_t end) {
  const at::Tensor values = input.values.slice(0, first, end);
  return {.rows = values.size(0), .values = values, .data = values};
}

// For z = logits / temperature, d log p[token] / dz = onehot - p and dH / dz = -p (log p + H).
// It works in FP32 on a few rows at a time, and reads them before it writes: `out` may be the
// logits.
void score_backward_with_entropy(const ScoreBackwardInput& input, const at::Tensor& entropy,
                                 const at::Tensor& grad_entropy, const at::Tensor& out) {
  const int64_t max_values = out.is_cuda() ? 32'000'000 : 1'000'000;
  const int64_t step = std::max<int64_t>(max_values / out.size(1), 1);
  for (int64_t first = 0; first < out.size(0); first += step) {
    const auto rows = [&](const at::Tensor& all) { return all.slice(0, first, first + step); };
    const auto column = [&](const at::Tensor& all) { return rows(all).unsqueeze(1); };
    const at::Tensor grad =
        rows(input.logits).to(at::kFloat).div_(input.temperature).sub_(column(input.log_sum_exp));
    const at::Tensor probs = grad.exp();
    grad.add_(column(entropy)).mul_(column(grad_entropy)).add_(column(input.grad_log_probs));
    grad.mul_(probs).neg_();
    grad.scatter_add_(1, column(input.tokens).to(at::kLong), column(input.grad_log_probs));
    rows(out).copy_(grad.div_(input.temperature));
  }
}

}  // namespace

HeadResult run_head(const Decoder& decoder, const Hidden& input, const Targets& targets,
                    bool for_backward) {
  const ProfileRange range("minite::head");
  HeadResult result{.input = final_norm(decoder, input)};
  const std::vector<int64_t> borders = chunk_borders(decoder, result.input.rows);
  std::vector<at::Tensor> log_probs;
  std::vector<at::Tensor> entropy;
  std::vector<at::Tensor> log_sum_exp;
  for (size_t next = 1; next < borders.size(); ++next) {
    const int64_t first = borders[next - 1];
    const int64_t end = borders[next];
    const at::Tensor logits = multiply(decoder.head, chunk_of(result.input, first, end));
    const Scores scores =
        score(decoder.engine, logits, targets.tokens.slice(0, first, end), targets.temperature);
    log_probs.push_back(scores.log_probs);
    entropy.push_back(scores.entropy);
    log_sum_exp.push_back(scores.log_sum_exp);
    const bool kept = for_backward && next + kKeptChunks >= borders.size();
    result.logits.push_back(kept ? logits : at::Tensor());
  }
  result.log_probs = at::cat(log_probs);
  result.entropy = at::cat(entropy);
  result.log_sum_exp = at::cat(log_sum_exp);
  return result;
}

at::Tensor head_backward(const Decoder& decoder, const HeadResult& saved, const Targets& targets,
                         const HeadGradients& given, BlockGradients& gradients) {
  const ProfileRange range("minite::head");
  const std::vector<int64_t> borders = chunk_borders(decoder, saved.input.rows);
  std::vector<at::Tensor> grad_values(saved.logits.size());
  // From the end, so that the kept logits are gone before any are made again.
  for (size_t index = grad_values.size(); index-- > 0;) {
    const int64_t first = borders[index];
    const Prepared chunk = chunk_of(saved.input, first, borders[index + 1]);
    const auto part = [&](const at::Tensor& all) { return all.narrow(0, first, chunk.rows); };
    at::Tensor logits = std::exchange(saved.logits[index], {});
    // The forward kernel runs again, since `log_sum_exp` fits only its bits.
    if (!logits.defined()) logits = multiply(decoder.head, chunk);
    const ScoreBackwardInput scored{logits, part(targets.tokens), targets.temperature,
                                    part(saved.log_sum_exp), part(given.log_probs)};
    if (given.entropy.defined()) {
      score_backward_with_entropy(scored, part(saved.entropy), part(given.entropy), logits);
    } else {
      score_backward(decoder.engine, scored, logits);
    }
    grad_values[index] = gradients.through(decoder.head, chunk, logits);
  }
  return final_norm_backward(decoder, saved.input, at::cat(grad_values), gradients);
}

at::Tensor final_norm_backward(const Decoder& decoder, const Prepared& normed,
                               const at::Tensor& grad_values, BlockGradients& gradients) {
  return norm_backward(decoder.engine, {.x = normed.sum,
                                        .gain = decoder.final_gain,
                                        .epsilon = decoder.config.final_epsilon,
                                        .grad_values = grad_values,
                                        .grad_gain = gradients.buffer_for(decoder.final_gain)});
}

}  // namespace minite
