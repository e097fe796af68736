// NVFP4 scale rules. The brackets fix the order of rounding: moving one changes stored bytes.
#pragma once

#include "format/scalar.h"

namespace minite {

inline constexpr int kBlockSize = 16;

enum class Rule : uint8_t { kMax, kFourOverSix, kFp8Exact };

// What amax maps to: the largest code times the largest block scale that the rule aims for.
MINITE_INLINE float rule_range(Rule rule) {
  return rule == Rule::kMax ? 2688.0F : rule == Rule::kFourOverSix ? 1536.0F : 192.0F;
}

// The FP32 factor that turns code * block scale back into a value.
MINITE_INLINE float outer_multiplier(Rule rule, float amax) {
  return amax * (1.0F / rule_range(rule));
}

MINITE_INLINE float decode_nvfp4(Rule rule, uint8_t code, uint8_t block_scale, float amax) {
  return decode_e2m1(code) * ((decode_e4m3(block_scale) * amax) * (1.0F / rule_range(rule)));
}

struct OuterScale {
  float amax;
  float encode;  // multiplies a value into the range of code * block scale
  float decode;  // 1 / encode
};

MINITE_INLINE OuterScale outer_scale(Rule rule, float amax) {
  const float encode = amax == 0.0F ? 1.0F : fminf(rule_range(rule) / amax, kFloatMax);
  return {amax, encode, 1.0F / encode};
}

// `fp8_exact` allows the 40 block scales whose product with every E2M1 value is an E4M3 value:
// 2^-8, 2^-7, 1.5 * 2^-7, then {1, 1.25, 1.5} * 2^e from 2^-6 up to 64.
inline constexpr int kFp8ExactScales = 40;

MINITE_INLINE uint8_t fp8_exact_scale(int index) {
  return static_cast<uint8_t>(index < 3 ? 2 * (index + 1) : 8 * (index / 3) + 2 * (index % 3));
}

// Index of the largest allowed scale <= base. Under a calibrated amax, base can be past the end.
MINITE_INLINE int fp8_exact_first_candidate(float base) {
  const int bits = static_cast<int>(float_bits(base) & 0x7FFFFFFFU);
  const int quarter = (bits >> 21) & 3;
  const int index = base < 0x1p-6F ? static_cast<int>(base * 256.0F) - 1
                                   : ((bits >> 23) - 120) * 3 + (quarter < 2 ? quarter : 2);
  return index < 0 ? 0 : index > kFp8ExactScales - 3 ? kFp8ExactScales - 3 : index;
}

// The block scales that a rule tries, from small to large. A later one wins only if strictly
// better.
struct ScaleCandidates {
  int count;
  uint8_t scales[3];
};

MINITE_INLINE ScaleCandidates scale_candidates(Rule rule, float block_max, OuterScale outer) {
  if (rule == Rule::kFourOverSix) {
    const float base = (block_max / kE2M1Max) * outer.encode;
    return {2, {encode_e4m3(base), encode_e4m3(base * 1.5F), 0}};
  }
  const float base = block_max * (outer.encode * (1.0F / kE2M1Max));
  if (rule == Rule::kMax) return {1, {encode_e4m3(base), 0, 0}};
  if (block_max == 0.0F) return {1, {0, 0, 0}};
  const int first = fp8_exact_first_candidate(base);
  return {3, {fp8_exact_scale(first), fp8_exact_scale(first + 1), fp8_exact_scale(first + 2)}};
}

// Brings the values of a block with one given scale onto the E2M1 range.
struct BlockEncoder {
  float first;
  float second;

  MINITE_INLINE BlockEncoder(Rule rule, uint8_t block_scale, OuterScale outer) {
    const float scale = decode_e4m3(block_scale);
    const bool exact = rule == Rule::kFp8Exact;
    first = exact ? outer.encode : 1.0F;
    second = fminf(1.0F / (exact ? scale : scale * outer.decode), kFloatMax);
  }

  MINITE_INLINE float operator()(float value) const { return (value * first) * second; }
};

// Squared error of 16 values under one candidate scale.
MINITE_INLINE float block_error(Rule rule, const float* values, uint8_t block_scale,
                                OuterScale outer) {
  const BlockEncoder scaled(rule, block_scale, outer);
  const float scale = decode_e4m3(block_scale);
  if (rule == Rule::kFp8Exact) {
    float runs[4] = {};
    for (int i = 0; i < kBlockSize; ++i) {
      const float magnitude = fabsf(scaled(values[i]));
      const float miss = magnitude - round_e2m1_magnitude(magnitude);
      runs[i / 4] = fmaf(miss, miss, runs[i / 4]);
    }
    return ((runs[0] + runs[1]) + (runs[2] + runs[3])) * (scale * scale);
  }
  float error = 0.0F;
  for (int i = 0; i < kBlockSize; ++i) {
    const float code = round_e2m1_magnitude(fabsf(scaled(values[i])));
    const float miss = ((code * scale) * outer.amax) / rule_range(rule) - fabsf(values[i]);
    error = error + (miss * miss);
  }
  return error;
}

MINITE_INLINE float block_magnitude(const float* values) {
  float largest = 0.0F;
  for (int i = 0; i < kBlockSize; ++i) largest = max_magnitude(largest, values[i]);
  return largest;
}

// The best candidate, given `error(block_scale)`. A 2D block passes the error of its whole tile.
template <typename Error>
MINITE_INLINE uint8_t best_scale(ScaleCandidates candidates, Error error) {
  uint8_t best = candidates.scales[0];
  if (candidates.count == 1) return best;
  float least = error(best);
  for (int i = 1; i < 3; ++i) {
    if (i >= candidates.count) break;
    const float next = error(candidates.scales[i]);
    if (next < least) {
      least = next;
      best = candidates.scales[i];
    }
  }
  return best;
}

// The scale of a 1D block of 16 values.
MINITE_INLINE uint8_t choose_block_scale(Rule rule, const float* values, OuterScale outer) {
  return best_scale(scale_candidates(rule, block_magnitude(values), outer),
                    [&](uint8_t scale) { return block_error(rule, values, scale, outer); });
}

// The 16 codes of a block, element i in bits 4i to 4i + 3: stored little-endian, the standard
// bytes.
MINITE_INLINE uint64_t encode_block(Rule rule, const float* values, uint8_t block_scale,
                                    OuterScale outer) {
  const BlockEncoder scaled(rule, block_scale, outer);
  uint64_t codes = 0;
  for (int i = 0; i < kBlockSize; ++i) codes |= uint64_t{encode_e2m1(scaled(values[i]))} << (4 * i);
  return codes;
}

}  // namespace minite
