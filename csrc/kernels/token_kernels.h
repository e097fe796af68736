// The two ends of the model: embedding look-up, log-softmax and token choice.
//
// The contract behind zero gap: choose() reports the bits that score() gives for the same logits.
// Both take log-probs after temperature and before top-k or top-p.
#pragma once

#include "kernels/gemm_backend.h"

namespace minite {

struct EmbedArgs {
  int64_t rows = 0;
  int64_t width = 0;
  const Bf16* table = nullptr;
  const int32_t* tokens = nullptr;  // [rows]; a negative token gives a row of zeros
  Bf16* out = nullptr;
};

struct Logits {
  int64_t rows = 0;
  int64_t vocab = 0;
  const Bf16* values = nullptr;  // [rows, vocab]
};

struct ScoreArgs {
  Logits logits;
  float temperature = 1;
  const int32_t* tokens = nullptr;  // [rows]
  float* log_probs = nullptr;       // [rows]
  float* entropy = nullptr;         // [rows]
  float* log_sum_exp = nullptr;     // [rows], of logits / temperature, for the backward pass
};

// Of one row. Read from device memory, so that one captured graph serves every call.
struct SamplingParams {
  float temperature = 1;  // 0 takes the largest logit (lowest id on a tie) and scores it at 1
  float top_p = 1;        // applied after top_k; tokens tied with the last one kept are kept too
  int32_t top_k = 0;      // 0 keeps all
  int32_t num_stop_tokens = 0;
  int32_t first_stop_token = 0;  // where the row's own begin in ChooseArgs::stop_tokens
};

// One row of the decode batch. All arrays are on the device, so steps need no host round trip.
// choose() draws with draw_bits(key, position), appends to the row's outputs, and moves `token` and
// `position` on. After a stop token, at `last_position`, or when the log-prob is not finite, it
// makes the row idle: token = position = -1. Idle rows are left alone.
struct ChooseArgs {
  Logits logits;
  const SamplingParams* params = nullptr;  // [rows]
  const int32_t* stop_tokens = nullptr;
  const uint64_t* keys = nullptr;           // [rows]
  const int32_t* last_positions = nullptr;  // [rows]
  int32_t* tokens = nullptr;                // [rows]
  int32_t* positions = nullptr;             // [rows]
  int32_t* counts = nullptr;                // [rows]: outputs written so far, below `capacity`
  int64_t capacity = 0;
  int32_t* out_tokens = nullptr;  // [rows, capacity]
  float* out_log_probs = nullptr;
  float* out_entropy = nullptr;
};

// The SplitMix64 finaliser over a key and a counter. Chaining it builds a row's key from the seed,
// the request id and the sample, so a draw depends on nothing else in the batch.
MINITE_INLINE uint64_t draw_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

// Records a row's chosen token and moves the row on, as ChooseArgs describes.
MINITE_INLINE void advance_row(const ChooseArgs& args, int64_t row, int32_t token, float log_prob,
                               float entropy) {
  const int64_t slot = row * args.capacity + args.counts[row]++;
  args.out_tokens[slot] = token;
  args.out_log_probs[slot] = log_prob;
  args.out_entropy[slot] = entropy;
  bool done = args.positions[row] >= args.last_positions[row] || !(fabsf(log_prob) <= kFloatMax);
  const SamplingParams& params = args.params[row];
  for (int i = 0; i < params.num_stop_tokens; ++i)
    done = done || token == args.stop_tokens[params.first_stop_token + i];
  args.tokens[row] = done ? -1 : token;
  args.positions[row] = done ? -1 : args.positions[row] + 1;
}

class TokenKernels {
 public:
  TokenKernels() = default;
  TokenKernels(const TokenKernels&) = delete;
  TokenKernels& operator=(const TokenKernels&) = delete;
  virtual ~TokenKernels() = default;

  virtual void embed(const EmbedArgs& args, Stream stream) const = 0;
  virtual void score(const ScoreArgs& args, Stream stream) const = 0;
  virtual void choose(const ChooseArgs& args, Stream stream) const = 0;
};

}  // namespace minite
