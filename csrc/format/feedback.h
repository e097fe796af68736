// Rounding a weight for the error in its layer's output. docs/warm-start.md derives the method.
//
// A row is rounded a block at a time, and each block makes up for the errors before it, as in GPTQ
// (Frantar et al., 2022). The inputs' second moments are taken as diagonal plus low rank, so all
// that a block needs of those errors is `rank` running sums. kernels/reference/format.cpp fixes the
// order of every operation.
#pragma once

#include "format/nvfp4.h"

namespace minite {

inline constexpr int kFeedbackRankStep = 64;
inline constexpr int kMaxFeedbackRank = 256;

// BF16 [k, width()]: a line for each column of the weight, in three parts.
struct FeedbackTable {
  const Bf16* lines = nullptr;
  int rank = 0;  // a multiple of kFeedbackRankStep

  // From 0: what a unit of this column's error adds to each running sum.
  // From gains(): how far each running sum moves this column's target.
  [[nodiscard]] MINITE_INLINE int gains() const { return rank; }
  // From neighbours(): how far the error of each earlier column of the block moves it. In the
  // column's own place stands the cost of its squared error.
  [[nodiscard]] MINITE_INLINE int neighbours() const { return 2 * rank; }
  [[nodiscard]] MINITE_INLINE int width() const { return 2 * rank + kBlockSize; }
};

// The nearest value that a block with one given scale can hold.
struct BlockRounder {
  BlockEncoder scaled;
  float unit;

  MINITE_INLINE BlockRounder(Rule rule, uint8_t block_scale, OuterScale outer)
      : scaled(rule, block_scale, outer), unit(decode_e4m3(block_scale) * outer.decode) {}

  MINITE_INLINE float operator()(float value) const {
    return copysignf(round_e2m1_magnitude(fabsf(scaled(value))), value) * unit;
  }
};

}  // namespace minite
