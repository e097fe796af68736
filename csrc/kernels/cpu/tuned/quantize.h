// csrc/format on vectors. A lane is a block, so each lane repeats the scalar code's operations in
// its order and gives its bytes. Scales are held as their values, not as bytes.
#pragma once

#include "kernels/cpu/tuned/families.h"

MINITE_SIMD_BEGIN

// The nearest E4M3 value to a magnitude, saturating at 448.
MINITE_SIMD Floats round_e4m3_magnitude(Floats magnitude) {
  const Floats limited = smaller(magnitude, splat(kE4M3Max));
  // Adding 2^20 times the binade leaves three mantissa bits; subnormals share the binade 2^-6.
  const Words binade = bits(larger(limited, splat(0x1p-6F))) & 0x7F800000U;
  const auto rounder = as<Floats>(binade + (20U << 23));
  return (limited + rounder) - rounder;
}

MINITE_SIMD Floats round_e4m3(Floats values) {
  return as<Floats>(bits(round_e4m3_magnitude(abs(values))) | (bits(values) & 0x80000000U));
}

// The bytes of values that are already E4M3.
MINITE_SIMD Words e4m3_bytes(Floats values) {
  const Floats magnitude = abs(values);
  const Words field = magnitude < 0x1p-6F ? bits(magnitude + 0x1p14F) & 0xFU
                                          : (bits(magnitude) >> 20) - (120U << 3);
  return field | ((bits(values) >> 24) & 0x80U);
}

MINITE_SIMD Floats load_e4m3(const uint8_t* source) {
  const Words bytes = widen_u8(source);
  const Ints field = as<Ints>(bytes & 0x7FU);
  const Floats magnitude =
      field < 8 ? to_floats(field) * 0x1p-9F : as<Floats>((field + (120 << 3)) << 20);
  return as<Floats>(bits(magnitude) | ((bytes & 0x80U) << 24));
}

// Twice each E2M1 value is an integer in -12..12. The offset makes it fit an unsigned byte.
inline constexpr int kCodeOffset = 12;

// Turns eight codes a lane into offset integers: the even elements, and the odd ones.
MINITE_SIMD void expand_codes(Words codes, Bytes& evens, Bytes& odds) {
  static constexpr uint8_t kTable[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  evens = look_up(kTable, as<Bytes>(codes & 0x0F0F0F0FU));
  odds = look_up(kTable, as<Bytes>((codes >> 4) & 0x0F0F0F0FU));
}

inline constexpr int kGroupValues = kWidth * kBlockSize;

// Up to kWidth neighbouring blocks: values[i] holds element i of each.
struct BlockGroup {
  Floats values[kBlockSize];
};

// `count` values remain in the row; lanes past them get zeros.
void load_group(const Bf16* source, int64_t count, BlockGroup& group);
void load_group(const float* source, int64_t count, BlockGroup& group);

// As the scalar round_e2m1_magnitude().
MINITE_SIMD Floats round_e2m1(Floats magnitude) {
  const Floats limited = smaller(magnitude, splat(kE2M1Max));
  const auto binade = as<Floats>(bits(larger(limited, splat(1.0F))) & 0x7F800000U);
  return fma(binade, splat(-0x1p22F), fma(binade, splat(0x1p22F), limited));
}

// As BlockEncoder.
struct GroupEncoder {
  float first;
  Floats second;

  [[nodiscard]] MINITE_SIMD Floats operator()(Floats values) const {
    return (values * first) * second;
  }
};

MINITE_SIMD GroupEncoder group_encoder(Rule rule, Floats scales, OuterScale outer) {
  const bool exact = rule == Rule::kFp8Exact;
  const Floats inverse = 1.0F / (exact ? scales : scales * outer.decode);
  return {exact ? outer.encode : 1.0F, smaller(abs(inverse), splat(kFloatMax))};
}

// The scales that fp8_exact allows step by 2^-8 below 2^-6, and by quarters of a binade from there
// on, leaving out the last quarter.
constexpr uint32_t kQuarter = 1U << 21;
constexpr float kLastFirstCandidate = 40.0F;

MINITE_SIMD Floats first_exact_scale(Floats base) {
  const Floats limited = larger(smaller(base, splat(kLastFirstCandidate)), splat(0x1p-8F));
  const Words quarters = bits(limited) & ~(kQuarter - 1);
  const Words allowed =
      (quarters & (3 * kQuarter)) == 3 * kQuarter ? quarters - kQuarter : quarters;
  return limited < 0x1p-6F ? to_floats(truncate(limited * 256.0F)) * 0x1p-8F : as<Floats>(allowed);
}

MINITE_SIMD Floats next_exact_scale(Floats scales) {
  const Words raw = bits(scales);
  const Words next = (raw & (2 * kQuarter)) != 0U ? raw + 2 * kQuarter : raw + kQuarter;
  return scales < 0x1p-6F ? scales + 0x1p-8F : as<Floats>(next);
}

MINITE_SIMD Floats fold_halves(Floats* terms, int count) {
  for (int half = count / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) terms[i] += terms[i + half];
  }
  return terms[0];
}

MINITE_SIMD Floats magnitudes(const BlockGroup* groups, int height) {
  Floats largest{};
  for (int row = 0; row < height; ++row) {
    for (const Floats& values : groups[row].values) largest = larger(largest, abs(values));
  }
  return largest;
}

// As best_scale() among scale_candidates().
template <typename Error>
MINITE_SIMD Floats best_scales(Rule rule, Floats largest, OuterScale outer, Error error_of) {
  if (rule == Rule::kFourOverSix) {
    const Floats base = abs((largest / kE2M1Max) * outer.encode);
    const Floats six = round_e4m3_magnitude(base);
    const Floats four = round_e4m3_magnitude(base * 1.5F);
    const Floats six_error = error_of(six);
    return error_of(four) < six_error ? four : six;
  }
  const Floats base = abs(largest * (outer.encode * (1.0F / kE2M1Max)));
  if (rule == Rule::kMax) return round_e4m3_magnitude(base);
  Floats tried = first_exact_scale(base);
  Floats best = tried;
  Floats least = error_of(tried);
  for (int i = 1; i < 3; ++i) {
    tried = next_exact_scale(tried);
    const Floats error = error_of(tried);
    best = error < least ? tried : best;
    least = error < least ? error : least;
  }
  return largest == 0.0F ? Floats{} : best;
}

// The scales of `height` groups, one under another, that share them: 1, or 16 for 2D blocks.
Floats choose_scales(Rule rule, const BlockGroup* groups, int height, OuterScale outer);

// Codes 0 to 7 of each block, and codes 8 to 15.
struct GroupCodes {
  Words halves[2];
};

GroupCodes encode_group(Rule rule, const BlockGroup& group, Floats scales, OuterScale outer);

// Writes the first `blocks` lanes in the standard layout, `stride` blocks apart.
void store_group(const GroupCodes& codes, Floats scales, int64_t blocks, uint8_t* code_bytes,
                 uint8_t* scale_bytes, int64_t stride = 1);

void quantize_with_feedback(const QuantizeArgs& args);

MINITE_SIMD_END
