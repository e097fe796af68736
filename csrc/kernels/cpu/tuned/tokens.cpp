#include <vector>

#include "kernels/cpu/tuned/families.h"
#include "kernels/reference/families.h"

MINITE_SIMD_BEGIN
namespace {

// Sums are FP32 within a chunk and FP64 across chunks, so a large vocabulary loses no accuracy.
constexpr int64_t kChunk = 512;

// The softmax of one row of logits.
class Distribution {
 public:
  Distribution(const Logits& logits, int64_t row, float temperature)
      : logits_(logits.values + row * logits.vocab),
        vocab_(logits.vocab),
        inverse_temperature_(1.0F / temperature) {
    Floats largest = splat(-kInfinity);
    for (int64_t i = 0; i < vocab_; i += kWidth) largest = max(logits_at(i), largest);
    largest_ = max_lane(largest);
    double mass = 0;
    double moment = 0;
    masses_.reserve(ceil_div(vocab_, kChunk));
    for (int64_t first = 0; first < vocab_; first += kChunk) {
      Floats weights[kSumVectors] = {};
      Floats moments[kSumVectors] = {};
      for (int64_t i = first; i < std::min(first + kChunk, vocab_); i += kSumLanes) {
        for (int part = 0; part < kSumVectors; ++part) {
          const Floats score = score_of(logits_at(i + part * kWidth));
          const Floats weight = exp(score);
          weights[part] += weight;
          moments[part] = fma(weight, weight > 0.0F ? score : Floats{}, moments[part]);
        }
      }
      masses_.push_back(total(weights));
      mass += masses_.back();
      moment += total(moments);
    }
    log_mass_ = std::log(mass);
    entropy_ = static_cast<float>(log_mass_ - moment / mass);
  }

  [[nodiscard]] float entropy() const { return entropy_; }

  [[nodiscard]] float log_sum_exp() const {
    return static_cast<float>(double{largest_} * inverse_temperature_ + log_mass_);
  }

  [[nodiscard]] float log_prob(int32_t token) const {
    return static_cast<float>(score_of(splat(to_float(logits_[token])))[0] - log_mass_);
  }

  [[nodiscard]] int32_t most_likely() const {
    for (int32_t token = 0; token < vocab_; ++token) {
      if (to_float(logits_[token]) == largest_) return token;
    }
    return 0;
  }

  // Inverts the cumulative distribution of the kept tokens, taken in id order.
  [[nodiscard]] int32_t draw(const SamplingParams& params, uint64_t random) {
    if (!std::isfinite(log_mass_)) return most_likely();
    float least = -kInfinity;
    if (params.top_k > 0 && params.top_k < vocab_) {
      least = highest_logit([&](float logit) { return count_from(logit) >= params.top_k; });
      weigh_from(least);
    }
    if (params.top_p < 1) {
      const double needed = params.top_p * kept_mass();
      least =
          highest_logit([&](float logit) { return logit <= least || weigh_from(logit) >= needed; });
      weigh_from(least);
    }
    double target = static_cast<double>(random >> 11) * 0x1p-53 * kept_mass();
    int64_t chunk = 0;
    for (; chunk < std::ssize(masses_) && target >= masses_[chunk]; ++chunk)
      target -= masses_[chunk];
    return chunk < std::ssize(masses_) ? find_in_chunk(chunk, least, target) : most_likely();
  }

 private:
  // Lanes past the vocabulary are minus infinity.
  [[nodiscard]] MINITE_SIMD Floats logits_at(int64_t first) const {
    if (first + kWidth <= vocab_) [[likely]]
      return load(logits_ + first);
    const int64_t left = std::max<int64_t>(vocab_ - first, 0);
    const Floats some = load(logits_ + vocab_ - left, left);
    return lane_numbers() < static_cast<int32_t>(left) ? some : splat(-kInfinity);
  }

  [[nodiscard]] MINITE_SIMD Floats score_of(Floats logits) const {
    return (logits - largest_) * inverse_temperature_;
  }

  [[nodiscard]] MINITE_SIMD Floats kept_weights(int64_t first, float least) const {
    const Floats logits = logits_at(first);
    return logits >= least ? exp(score_of(logits)) : Floats{};
  }

  [[nodiscard]] double kept_mass() const {
    double mass = 0;
    for (const float part : masses_) mass += part;
    return mass;
  }

  // Keeps the tokens whose logit is at least `least`, and returns their weight.
  double weigh_from(float least) {
    for (int64_t first = 0; first < vocab_; first += kChunk) {
      masses_[first / kChunk] = sum_over(std::min(kChunk, vocab_ - first),
                                         [&](int64_t i) { return kept_weights(first + i, least); });
    }
    return kept_mass();
  }

  [[nodiscard]] float count_from(float least) const {
    return sum_over(vocab_, [&](int64_t i) { return logits_at(i) >= least ? splat(1) : Floats{}; });
  }

  // The highest BF16 value, up to the largest logit, for which enough() holds. Bisecting the 65,536
  // values takes 16 passes and needs no sort.
  template <typename Enough>
  [[nodiscard]] float highest_logit(Enough enough) const {
    const auto value = [&](int rank) {
      return to_float(Bf16{static_cast<uint16_t>(rank < 0 ? 0x8000 - rank : rank)});
    };
    int low = -0x7F80;
    for (int high = 0x7F80; low < high;) {
      const int middle = low + (high - low + 1) / 2;
      if (value(middle) <= largest_ && enough(value(middle))) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return value(low);
  }

  // Rounding can leave a little of `target` at the chunk's end; its last kept token takes that.
  [[nodiscard]] int32_t find_in_chunk(int64_t chunk, float least, double target) const {
    int64_t token = 0;
    for (int64_t first = chunk * kChunk; first < (chunk + 1) * kChunk; first += kWidth) {
      const Floats weights = kept_weights(first, least);
      for (int lane = 0; lane < kWidth && target >= 0; ++lane) {
        if (weights[lane] > 0) token = first + lane;
        target -= weights[lane];
      }
    }
    return static_cast<int32_t>(token);
  }

  const Bf16* logits_;
  int64_t vocab_;
  float inverse_temperature_;
  float largest_ = 0;
  float entropy_ = 0;
  double log_mass_ = 0;
  std::vector<float> masses_;  // of each chunk's kept tokens
};

class Tokens final : public TokenKernels {
 public:
  void embed(const EmbedArgs& args, Stream stream) const override {
    reference::token_kernels().embed(args, stream);
  }

  void score(const ScoreArgs& args, Stream /*stream*/) const override {
    parallel_for(args.logits.rows, args.logits.vocab, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const Distribution distribution(args.logits, row, args.temperature);
        args.log_probs[row] = distribution.log_prob(args.tokens[row]);
        args.entropy[row] = distribution.entropy();
        args.log_sum_exp[row] = distribution.log_sum_exp();
      }
    });
  }

  void choose(const ChooseArgs& args, Stream /*stream*/) const override {
    parallel_for(args.logits.rows, args.logits.vocab, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (args.positions[row] < 0) continue;
        const SamplingParams& params = args.params[row];
        const bool greedy = params.temperature == 0;
        Distribution distribution(args.logits, row, greedy ? 1.0F : params.temperature);
        const int32_t token =
            greedy ? distribution.most_likely()
                   : distribution.draw(params, draw_bits(args.keys[row], args.positions[row]));
        advance_row(args, row, token, distribution.log_prob(token), distribution.entropy());
      }
    });
  }
};

}  // namespace

const TokenKernels& token_kernels() {
  static const Tokens kernels;
  return kernels;
}

MINITE_SIMD_END
