#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "kernels/reference/families.h"

namespace minite::reference {
namespace {

struct Softmax {
  std::vector<double> log_probs;
  double log_sum_exp = 0;
  double entropy = 0;
};

Softmax softmax(const Logits& logits, int64_t row, float temperature) {
  Softmax result{.log_probs = std::vector<double>(logits.vocab)};
  std::vector<double>& scores = result.log_probs;
  for (int64_t i = 0; i < logits.vocab; ++i)
    scores[i] = double{to_float(logits.values[row * logits.vocab + i])} / temperature;
  const double largest = std::ranges::max(scores);
  double total = 0;
  for (const double score : scores) total += std::exp(score - largest);
  result.log_sum_exp = largest + std::log(total);
  for (double& score : scores) {
    score = (score - largest) - std::log(total);
    if (!std::isinf(score)) result.entropy -= std::exp(score) * score;
  }
  return result;
}

// The least probability that top-k and then top-p keep.
double least_kept(std::vector<double> probs, const SamplingParams& params) {
  std::ranges::sort(probs, std::greater{});
  const bool limited = params.top_k > 0 && params.top_k < std::ssize(probs);
  const double least = limited ? probs[params.top_k - 1] : 0.0;
  if (params.top_p >= 1) return least;
  std::erase_if(probs, [&](double prob) { return prob < least; });
  const double needed = params.top_p * std::accumulate(probs.begin(), probs.end(), 0.0);
  double mass = 0;
  for (const double prob : probs) {
    mass += prob;
    if (mass >= needed) return prob;
  }
  return least;
}

// Inverts the cumulative distribution of the kept tokens, taken in id order.
int32_t draw(std::vector<double> probs, const SamplingParams& params, uint64_t bits) {
  for (double& prob : probs) prob = std::exp(prob);
  const double least = least_kept(probs, params);
  std::ranges::replace_if(
      probs, [&](double prob) { return prob < least; }, 0.0);
  std::partial_sum(probs.begin(), probs.end(), probs.begin());
  const double target = static_cast<double>(bits >> 11) * 0x1p-53 * probs.back();
  return static_cast<int32_t>(std::upper_bound(probs.begin(), probs.end() - 1, target) -
                              probs.begin());
}

class Tokens final : public TokenKernels {
 public:
  void embed(const EmbedArgs& args, Stream /*stream*/) const override {
    for (int64_t row = 0; row < args.rows; ++row) {
      Bf16* out = args.out + row * args.width;
      if (args.tokens[row] < 0) {
        std::fill_n(out, args.width, Bf16{0});
      } else {
        std::copy_n(args.table + args.tokens[row] * args.width, args.width, out);
      }
    }
  }

  void score(const ScoreArgs& args, Stream /*stream*/) const override {
    for (int64_t row = 0; row < args.logits.rows; ++row) {
      const Softmax scores = softmax(args.logits, row, args.temperature);
      args.log_probs[row] = static_cast<float>(scores.log_probs[args.tokens[row]]);
      args.entropy[row] = static_cast<float>(scores.entropy);
      args.log_sum_exp[row] = static_cast<float>(scores.log_sum_exp);
    }
  }

  void choose(const ChooseArgs& args, Stream /*stream*/) const override {
    for (int64_t row = 0; row < args.logits.rows; ++row) {
      if (args.positions[row] < 0) continue;
      const SamplingParams& params = args.params[row];
      const bool greedy = params.temperature == 0;
      const Softmax scores = softmax(args.logits, row, greedy ? 1.0F : params.temperature);
      const std::vector<double>& log_probs = scores.log_probs;
      const int32_t token =
          greedy || !std::isfinite(scores.log_sum_exp)
              ? static_cast<int32_t>(std::ranges::max_element(log_probs) - log_probs.begin())
              : draw(log_probs, params, draw_bits(args.keys[row], args.positions[row]));
      advance_row(args, row, token, static_cast<float>(log_probs[token]),
                  static_cast<float>(scores.entropy));
    }
  }
};

}  // namespace

const TokenKernels& token_kernels() {
  static const Tokens kernels;
  return kernels;
}

}  // namespace minite::reference
