// The layouts and the parts of a linear layer.
#pragma once

#include "kernels/cpu/tuned/multiply.h"

MINITE_SIMD_BEGIN

// A packed weight is cut into strips of kTileColumns output columns, the last padded with zeros.
// A strip is its blocks in K order, so a kernel reads one stream, with a column in each lane.
struct WeightBlock {
  uint32_t codes[2][kTileColumns];  // each column's codes 0 to 7, then 8 to 15
  uint8_t scales[kTileColumns];
};

// The same 16 values of each column, of an FP8 weight.
struct Fp8Block {
  uint8_t bytes[kBlockSize][kTileColumns];
};

// A block of NVFP4 activations. With `dot` the product of `codes` and a weight block's offset
// codes, dot * scale + offset is the true product times 256, which the weight's scale divides out.
struct ActivationBlock {
  int8_t codes[kBlockSize];  // doubled, in the order of expand_codes()
  float scale;
  float offset;
};

// NVFP4 activations are stored in panels of up to kPanelRows rows: [block][row] within a panel.
// FP8 activations are stored as their BF16 values, [rows, k].
inline constexpr int64_t kPanelRows = 48;

MINITE_SIMD Strided<ActivationBlock> activation_panel(Operand operand, int64_t rows, int64_t k,
                                                      int64_t panel) {
  const int64_t first_row = panel * kPanelRows;
  return {static_cast<ActivationBlock*>(operand.data) + first_row * (k / kBlockSize),
          std::min(kPanelRows, rows - first_row)};
}

// Scales `count` sums of one row, adds the bias and writes those that are inside the output.
MINITE_SIMD void finish_row(const GemmArgs& args, int64_t row, int64_t first_column,
                            const float* sums, int64_t count) {
  const float x_multiplier = args.x.multipliers != nullptr ? args.x.multipliers[row] : 1.0F;
  for (int64_t i = 0; i < count && first_column + i < args.n; i += kWidth) {
    const int64_t column = first_column + i;
    const int64_t left = args.n - column;
    const Floats multiplier = args.weight_multipliers != nullptr
                                  ? x_multiplier * load(args.weight_multipliers + column, left)
                                  : splat(x_multiplier);
    const Floats bias = args.bias != nullptr ? load(args.bias + column, left) : Floats{};
    store(args.out + row * args.n + column, fma(load(sums + i), multiplier, bias), left);
  }
}

void prepare_rows(const PrepareArgs& args);

void gemm_w4a4(const GemmArgs& args);
void gemm_decoded(const GemmArgs& args);  // packed weights, and BF16 or FP8 activations
void gemm_bf16(const GemmArgs& args);
void gemm_grouped(const GroupedGemmArgs& args);

MINITE_SIMD_END
