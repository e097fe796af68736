#include <algorithm>

#include "format/fp8.h"
#include "kernels/reference/families.h"

namespace minite::reference {
namespace {

float element(const Matrix& x, int64_t row, int64_t column) {
  const int64_t index = row * x.k + column;
  return x.bf16 != nullptr ? to_float(x.bf16[index]) : x.fp32[index];
}

float fold_halves(float* terms, int count) {
  for (int half = count / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) terms[i] += terms[i + half];
  }
  return terms[0];
}

void store_block(const QuantizeArgs& args, int64_t index, const float* values, uint8_t scale,
                 OuterScale outer) {
  const uint64_t codes = encode_block(args.rule, values, scale, outer);
  std::memcpy(args.codes + index / 2, &codes, sizeof codes);
  args.block_scales[index / kBlockSize] = scale;
}

// Quantises the 16 columns from `column` on, in `height` rows that share one block scale.
void quantize_block(const QuantizeArgs& args, int64_t first_row, int height, int64_t column) {
  const OuterScale outer = outer_scale(args.rule, args.amax[args.amax_per_row ? first_row : 0]);
  float values[kBlockSize][kBlockSize];
  float largest = 0;
  for (int row = 0; row < height; ++row) {
    for (int i = 0; i < kBlockSize; ++i)
      values[row][i] = element(args.x, first_row + row, column + i);
    largest = max_magnitude(largest, block_magnitude(values[row]));
  }
  const uint8_t scale = best_scale(scale_candidates(args.rule, largest, outer), [&](uint8_t tried) {
    float errors[kBlockSize] = {};
    for (int row = 0; row < height; ++row)
      errors[row] = block_error(args.rule, values[row], tried, outer);
    return fold_halves(errors, height);
  });
  for (int row = 0; row < height; ++row)
    store_block(args, (first_row + row) * args.x.k + column, values[row], scale, outer);
}

void quantize_row_with_feedback(const QuantizeArgs& args, int64_t row) {
  const FeedbackTable& table = args.feedback;
  const OuterScale outer = outer_scale(args.rule, args.amax[args.amax_per_row ? row : 0]);
  float sums[kMaxFeedbackRank] = {};
  for (int64_t column = 0; column < args.x.k; column += kBlockSize) {
    const auto entry = [&](int i, int place) {
      return to_float(table.lines[(column + i) * table.width() + place]);
    };
    float targets[kBlockSize];
    for (int i = 0; i < kBlockSize; ++i) {
      targets[i] = element(args.x, row, column + i);
      for (int c = 0; c < table.rank; ++c)
        targets[i] = fmaf(sums[c], entry(i, table.gains() + c), targets[i]);
    }
    const ScaleCandidates candidates = scale_candidates(args.rule, block_magnitude(targets), outer);
    const uint8_t scale = best_scale(candidates, [&](uint8_t tried) {
      const BlockRounder rounded(args.rule, tried, outer);
      float costs[kBlockSize];
      for (int i = 0; i < kBlockSize; ++i) {
        const float miss = targets[i] - rounded(targets[i]);
        costs[i] = (miss * miss) * entry(i, table.neighbours() + i);
      }
      return fold_halves(costs, kBlockSize);
    });
    const BlockRounder rounded(args.rule, scale, outer);
    float moved[kBlockSize];
    for (int i = 0; i < kBlockSize; ++i) {
      moved[i] = targets[i];
      for (int j = 0; j < i; ++j)
        moved[i] = fmaf(targets[j] - rounded(moved[j]), entry(i, table.neighbours() + j), moved[i]);
      const float error = element(args.x, row, column + i) - rounded(moved[i]);
      for (int c = 0; c < table.rank; ++c) sums[c] = fmaf(error, entry(i, c), sums[c]);
    }
    store_block(args, row * args.x.k + column, moved, scale, outer);
  }
}

class Format final : public FormatKernels {
 public:
  void amax(const Matrix& x, bool per_row, float* out, Stream /*stream*/) const override {
    std::fill_n(out, per_row ? x.rows : 1, 0.0F);
    for (int64_t row = 0; row < x.rows; ++row) {
      float& largest = out[per_row ? row : 0];
      for (int64_t i = 0; i < x.k; ++i) largest = max_magnitude(largest, element(x, row, i));
    }
  }

  void quantize_fp8(const Matrix& x, const float* amax, uint8_t* out,
                    Stream /*stream*/) const override {
    for (int64_t i = 0; i < x.rows * x.k; ++i)
      out[i] = encode_e4m3(to_float(x.bf16[i]) * fp8_encode_scale(amax[i / x.k]));
  }

  void quantize(const QuantizeArgs& args, Stream /*stream*/) const override {
    if (args.feedback.lines != nullptr) {
      for (int64_t row = 0; row < args.x.rows; ++row) quantize_row_with_feedback(args, row);
      return;
    }
    const int height = args.tiles ? kBlockSize : 1;
    for (int64_t row = 0; row < args.x.rows; row += height) {
      for (int64_t i = 0; i < args.x.k; i += kBlockSize) quantize_block(args, row, height, i);
    }
  }
};

}  // namespace

const FormatKernels& format_kernels() {
  static const Format kernels;
  return kernels;
}

}  // namespace minite::reference
