// Softmax attention of a few neighbouring tokens, for the query heads that share one KV head.
//
// Keys arrive in tiles of kPageTokens, placed by their position in the sequence. Decoding is a
// block of one token, and no sum crosses tokens, so it has the bits of prefill.
#pragma once

#include "kernels/cpu/tuned/multiply.h"

MINITE_SIMD_BEGIN

class QueryBlock {
 public:
  QueryBlock(AttentionShape shape, int64_t most_tokens);

  // A row of `queries` is one token's heads. The first token is at `position`.
  void start(Strided<const Bf16> queries, int64_t tokens, int64_t position);

  // Where the first tile that any of the tokens sees starts.
  [[nodiscard]] int64_t first_tile() const {
    return first_visible(window_, position_) / kPageTokens * kPageTokens;
  }

  // How many keys the tile that starts at `first_key` has to hold; none when it is past the end.
  [[nodiscard]] int64_t tile_keys(int64_t first_key) const {
    return std::min<int64_t>(kPageTokens, position_ + tokens_ - first_key);
  }

  void add_tile(int64_t first_key, Strided<const Bf16> keys, Strided<const Bf16> values);

  // `log_sum_exp` has a row for each head, and may hold null.
  void finish(Strided<Bf16> out, Strided<float> log_sum_exp) const;

 private:
  void transpose_keys(Strided<const Bf16> keys, int64_t count, int64_t padded);
  void weigh(int64_t row, int64_t hidden, int64_t visible);

  int64_t group_;
  int64_t dim_;
  int window_;
  int64_t tokens_ = 0;
  int64_t position_ = 0;
  Scratch<float> keys_;  // [dim, kPageTokens]
  // Each of these has a row for each token and head.
  Scratch<float> queries_;
  Scratch<float> weights_;
  Scratch<float> sums_;
  Scratch<float> totals_;  // kSumLanes running sums of the weights
  Scratch<float> largest_;
};

MINITE_SIMD_END
