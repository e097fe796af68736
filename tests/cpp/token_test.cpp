// Log-softmax and token choice.
#include <numeric>

#include "kernel_fixture.h"

namespace minite::testing {
namespace {

MINITE_FOR_EACH_ISA(Tokens);

constexpr int64_t kRows = 24;
constexpr Bf16 kMinusInfinity{0xFF80};

// Each row's log-prob, then each row's entropy, then each row's log-sum-exp.
std::vector<float> score(const Backend& backend, const Values& logits, float temperature,
                         const std::vector<int32_t>& tokens) {
  std::vector<float> out(3 * kRows);
  backend.tokens.score({{kRows, std::ssize(logits) / kRows, logits.data()},
                        temperature,
                        tokens.data(),
                        &out[0],
                        &out[kRows],
                        &out[2 * kRows]},
                       nullptr);
  return out;
}

struct Choice {
  std::vector<int32_t> tokens = std::vector<int32_t>(kRows);
  std::vector<int32_t> positions = std::vector<int32_t>(kRows, 5);
  std::vector<float> scores = std::vector<float>(2 * kRows);  // log-probs, then entropies
};

Choice choose(const Backend& backend, const Values& logits, SamplingParams params) {
  Choice choice;
  std::vector<uint64_t> keys(kRows);
  std::iota(keys.begin(), keys.end(), 0);
  const std::vector<int32_t> last_positions(kRows, 100);
  std::vector<int32_t> next_tokens(kRows);
  std::vector<int32_t> counts(kRows);
  const std::vector<SamplingParams> row_params(kRows, params);
  backend.tokens.choose({{kRows, std::ssize(logits) / kRows, logits.data()},
                         row_params.data(),
                         nullptr,
                         keys.data(),
                         last_positions.data(),
                         next_tokens.data(),
                         choice.positions.data(),
                         counts.data(),
                         1,
                         choice.tokens.data(),
                         &choice.scores[0],
                         &choice.scores[kRows]},
                        nullptr);
  return choice;
}

TEST_P(Tokens, scores_match_the_reference) {
  for (const int64_t vocab : {2, 19, 1541}) {
    Values logits = gaussian(kRows * vocab, 1, 5);
    logits[0] = kMinusInfinity;
    logits[vocab] = to_bf16(300);
    const std::vector<int32_t> tokens(kRows, vocab - 1);
    const auto run = [&](const Backend& backend) { return score(backend, logits, 0.7F, tokens); };
    EXPECT_TRUE(close(run_everywhere(run), run(reference()), 2e-6F)) << vocab;
  }
}

TEST_P(Tokens, choice_matches_the_reference_and_scores_bitwise) {
  constexpr SamplingParams kParams[] = {{1, 1, 0}, {0, 1, 0},     {0.6F, 0.8F, 0},
                                        {2, 1, 7}, {1, 1e-6F, 0}, {3, 0.5F, 40},
                                        {1, 1, 1}, {1, 1, 5000}};
  for (const int64_t vocab : {3, 1541}) {
    Values logits = gaussian(kRows * vocab, 2, 2);
    // Coarse logits tie, at the top and at the cut.
    for (Bf16& logit : std::span(logits).first(kRows / 2 * vocab))
      logit = to_bf16(std::round(to_float(logit)) - 4);
    logits[1] = kMinusInfinity;
    for (const SamplingParams params : kParams) {
      const Choice actual = with_threads(2, [&] { return choose(tuned(), logits, params); });
      EXPECT_EQ(actual.tokens, choose(reference(), logits, params).tokens)
          << "top_p " << params.top_p << ", top_k " << params.top_k;
      const float temperature = params.temperature == 0 ? 1 : params.temperature;
      EXPECT_TRUE(same_bits(
          actual.scores, slice(score(tuned(), logits, temperature, actual.tokens), 0, 2 * kRows)));
    }
  }
}

TEST_P(Tokens, a_non_finite_logit_ends_its_row) {
  constexpr int64_t kVocab = 37;
  Values logits = gaussian(kRows * kVocab, 3);
  logits[kVocab - 1] = kNan;
  logits[kVocab + 3] = kInfinity;
  std::fill_n(&logits[2 * kVocab], kVocab, kNan);
  for (const SamplingParams params : {SamplingParams{0, 1, 0}, SamplingParams{1, 0.5F, 4}}) {
    const Choice choice = choose(tuned(), logits, params);
    for (int row = 0; row < kRows; ++row) {
      EXPECT_EQ(std::isfinite(choice.scores[row]), row > 2);
      EXPECT_EQ(choice.positions[row], row > 2 ? 6 : -1);
      EXPECT_TRUE(choice.tokens[row] >= 0 && choice.tokens[row] < kVocab);
    }
  }
}

}  // namespace
}  // namespace minite::testing
