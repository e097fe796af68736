// How a quantised KV cache rounds one token's key or value in one head.
//
// The outer scale is a power of two, so every rounded value is exact in BF16: prefill and the
// learner read BF16 copies, decoding reads the cache, and both see the same numbers.
#pragma once

#include "format/nvfp4.h"

namespace minite {

enum class KvFormat : uint8_t { kBf16, kFp8, kNvfp4 };

// The power of two that brings amax into [128, 256) for FP8, or [512, 1024) for NVFP4.
// A non-finite amax gives NaN, so that the fault reaches the output.
MINITE_INLINE float kv_outer_scale(KvFormat format, float amax) {
  const int exponent = static_cast<int>((float_bits(amax) >> 23) & 0xFFU);
  if (exponent == 0xFF) return float_from_bits(0x7FC00000U);
  const int shifted = exponent - (format == KvFormat::kFp8 ? 7 : 9);
  return float_from_bits(static_cast<uint32_t>(shifted < 64 ? 64 : shifted) << 23);
}

// FP8: value = decode_e4m3(byte) * outer.
MINITE_INLINE uint8_t encode_kv_fp8(float value, float outer) {
  return encode_e4m3(value * (1.0F / outer));
}

// NVFP4: value = decode_e2m1(code) * decode_e4m3(scale) * outer, in blocks of 16 along the head.
struct KvBlock {
  uint64_t codes;
  uint8_t scale;
};

inline constexpr Rule kKvRule = Rule::kFourOverSix;
// 2^-6, the least normal E4M3 value: a reader can widen a scale with shifts alone.
inline constexpr uint8_t kKvLeastScale = 8;

MINITE_INLINE OuterScale kv_nvfp4_scale(float outer) {
  return {rule_range(kKvRule) * outer, 1.0F / outer, outer};
}

MINITE_INLINE KvBlock encode_kv_nvfp4(const float* values, float outer) {
  const OuterScale scale = kv_nvfp4_scale(outer);
  // block_error() without its division, which a power of two makes exact.
  const auto error = [&](uint8_t candidate) {
    const BlockEncoder scaled(kKvRule, candidate, scale);
    const float step = decode_e4m3(candidate) * outer;
    float sum = 0.0F;
    for (int i = 0; i < kBlockSize; ++i) {
      const float miss = round_e2m1_magnitude(fabsf(scaled(values[i]))) * step - fabsf(values[i]);
      sum = sum + (miss * miss);
    }
    return sum;
  };
  const uint8_t chosen =
      best_scale(scale_candidates(kKvRule, block_magnitude(values), scale), error);
  const uint8_t block_scale = chosen < kKvLeastScale ? uint8_t{kKvLeastScale} : chosen;
  return {encode_block(kKvRule, values, block_scale, scale), block_scale};
}

}  // namespace minite
