// Scalar number formats: BF16, E2M1 and E4M3, for host and device.
//
// Every build turns off FMA contraction, so each `*`, `+` and `/` here is one rounded operation.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MINITE_INLINE __host__ __device__ __forceinline__
#else
#define MINITE_INLINE inline
#endif

namespace minite {

inline constexpr float kE2M1Max = 6.0F;
inline constexpr float kE4M3Max = 448.0F;
inline constexpr float kFloatMax = 0x1.fffffep127F;

MINITE_INLINE uint32_t float_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

MINITE_INLINE float float_from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// The larger magnitude. It compares bits because fmaxf would drop a NaN, which must stay visible.
MINITE_INLINE float max_magnitude(float a, float b) {
  const uint32_t a_bits = float_bits(a) & 0x7FFFFFFFU;
  const uint32_t b_bits = float_bits(b) & 0x7FFFFFFFU;
  return float_from_bits(a_bits > b_bits ? a_bits : b_bits);
}

struct Bf16 {
  uint16_t bits;
};

MINITE_INLINE float to_float(Bf16 value) { return float_from_bits(uint32_t{value.bits} << 16); }
MINITE_INLINE float to_float(float value) { return value; }

// Rounds to nearest even.
MINITE_INLINE Bf16 to_bf16(float value) {
  const uint32_t bits = float_bits(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return {0x7FC0};
  return {static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16)};
}

MINITE_INLINE float round_to_bf16(float value) { return to_float(to_bf16(value)); }

// The nearest E2M1 value to a magnitude, ties to the even code, saturating at 6.
MINITE_INLINE float round_e2m1_magnitude(float magnitude) {
  const float limited = fminf(magnitude, kE2M1Max);
  // Adding 2^22 times the value's binade leaves one mantissa bit, and the addition does the
  // rounding.
  const float binade = float_from_bits(float_bits(fmaxf(limited, 1.0F)) & 0x7F800000U);
  return fmaf(binade, -0x1p22F, fmaf(binade, 0x1p22F, limited));
}

// The sign bit is set exactly when value < 0, so -0.0 gives code 0.
MINITE_INLINE uint8_t encode_e2m1(float value) {
  const float magnitude = round_e2m1_magnitude(fabsf(value));
  const uint32_t index =
      magnitude < 1.0F ? (magnitude > 0.0F ? 1U : 0U) : (float_bits(magnitude) >> 22) - 252U;
  return static_cast<uint8_t>(index | (value < 0.0F ? 8U : 0U));
}

MINITE_INLINE float decode_e2m1(uint8_t code) {
  const uint32_t index = code & 7U;
  const float magnitude =
      index < 2 ? 0.5F * static_cast<float>(index) : float_from_bits((index + 252U) << 22);
  return (code & 8U) != 0 ? -magnitude : magnitude;
}

// Rounds to nearest even and saturates at 448. Never writes the NaN byte.
MINITE_INLINE uint8_t encode_e4m3(float value) {
  const uint32_t sign = (float_bits(value) >> 24) & 0x80U;
  const float magnitude = fminf(fabsf(value), kE4M3Max);
  if (magnitude < 0x1p-6F) {
    // Subnormal: the step is 2^-9, which is the last bit of a float near 2^14.
    return static_cast<uint8_t>(sign | (float_bits(magnitude + 0x1p14F) & 0xFU));
  }
  const uint32_t bits = float_bits(magnitude);
  return static_cast<uint8_t>(sign |
                              (((bits + 0x7FFFFU + ((bits >> 20) & 1U)) >> 20) - (120U << 3)));
}

MINITE_INLINE float decode_e4m3(uint8_t byte) {
  const uint32_t field = byte & 0x7FU;
  const float magnitude = field < 8 ? static_cast<float>(field) * 0x1p-9F
                                    : float_from_bits((field + (120U << 3)) << 20);
  return (byte & 0x80U) != 0 ? -magnitude : magnitude;
}

}  // namespace minite
