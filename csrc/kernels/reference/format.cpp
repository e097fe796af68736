#include <algorithm>

#include "kernels/reference/families.h"

namespace minite::reference {
namespace {

float element(const Matrix& x, int64_t row, int64_t column) {
  const int64_t index = row * x.k + column;
  return x.bf16 != nullptr ? to_float(x.bf16[index]) : x.fp32[index];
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
    for (int half = height / 2; half > 0; half /= 2) {
      for (int row = 0; row < half; ++row) errors[row] += errors[row + half];
    }
    return errors[0];
  });
  for (int row = 0; row < height; ++row) {
    const int64_t index = (first_row + row) * args.x.k + column;
    const uint64_t codes = encode_block(args.rule, values[row], scale, outer);
    std::memcpy(args.codes + index / 2, &codes, sizeof codes);
    args.block_scales[index / kBlockSize] = scale;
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

  void quantize(const QuantizeArgs& args, Stream /*stream*/) const override {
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
