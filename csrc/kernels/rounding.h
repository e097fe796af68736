// Rounding to NVFP4 and back, for the backward pass. Every back end runs this one function.
#pragma once

#include "kernels/token_kernels.h"

namespace minite {

// out = bf16(the value of x's code).
struct RoundArgs {
  int64_t rows = 0;
  int64_t k = 0;
  const Bf16* x = nullptr;
  Rule rule = Rule::kMax;
  bool down_columns = false;  // a block is 16 rows of one column; `rows` is then a multiple of 16
  bool amax_per_row = false;  // not with down_columns
  const float* amax = nullptr;
  // Optional, on the device. A value then goes to one of its two neighbours, with odds that keep
  // its mean. Block scales still round to nearest.
  const uint64_t* seed = nullptr;
  Bf16* out = nullptr;
};

// `draw` is uniform in (0, 1).
MINITE_INLINE float round_e2m1_stochastically(float magnitude, float draw) {
  const float limited = fminf(magnitude, kE2M1Max);
  const float step = limited < 2.0F ? 0.5F : limited < 4.0F ? 1.0F : 2.0F;
  const float steps = limited * (limited < 2.0F ? 2.0F : limited < 4.0F ? 1.0F : 0.5F);
  const auto below = static_cast<float>(static_cast<int>(steps));
  // A comparison, because adding the draw and flooring could round an exact value up.
  return (draw < steps - below ? below + 1.0F : below) * step;
}

// Rounds one of the rows * k / 16 blocks.
MINITE_INLINE void round_block(const RoundArgs& args, int64_t block) {
  const int64_t stride = args.down_columns ? args.k : 1;
  const int64_t first = block / stride * stride * kBlockSize + block % stride;
  float values[kBlockSize];
  for (int i = 0; i < kBlockSize; ++i) values[i] = to_float(args.x[first + i * stride]);
  const OuterScale outer =
      outer_scale(args.rule, args.amax[args.amax_per_row ? first / args.k : 0]);
  const uint8_t scale = choose_block_scale(args.rule, values, outer);
  const BlockEncoder scaled(args.rule, scale, outer);
  const float unit = outer_multiplier(args.rule, decode_e4m3(scale) * outer.amax);
  uint64_t bits = 0;
  for (int i = 0; i < kBlockSize; ++i) {
    const float magnitude = fabsf(scaled(values[i]));
    float rounded = round_e2m1_magnitude(magnitude);
    if (args.seed != nullptr) {
      bits = i % 4 == 0 ? draw_bits(*args.seed, 4 * block + i / 4) : bits >> 16;
      const float draw = (static_cast<float>(static_cast<uint16_t>(bits)) + 0.5F) * 0x1p-16F;
      rounded = round_e2m1_stochastically(magnitude, draw);
    }
    args.out[first + i * stride] = to_bf16(copysignf(rounded, values[i]) * unit);
  }
}

}  // namespace minite
