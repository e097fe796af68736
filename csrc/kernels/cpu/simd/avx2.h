// The primitives of simd/portable.h for AVX2.
#pragma once

#include <immintrin.h>

#include "kernels/cpu/simd/target.h"

MINITE_SIMD_BEGIN

inline constexpr int kRegisters = 16;

MINITE_SIMD Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// AVX2 shuffles and packs within 128-bit halves; this puts their four quarters back in order.
MINITE_SIMD __m256i join_halves(__m256i value) { return _mm256_permute4x64_epi64(value, 0xD8); }

MINITE_SIMD Words even(Words a, Words b) {
  return Words(join_halves(__m256i(_mm256_shuffle_ps(__m256(a), __m256(b), 0x88))));
}

MINITE_SIMD Words odd(Words a, Words b) {
  return Words(join_halves(__m256i(_mm256_shuffle_ps(__m256(a), __m256(b), 0xDD))));
}

MINITE_SIMD Words widen_u8(const void* source) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
}

MINITE_SIMD Words widen_u16(const void* source) {
  return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}

MINITE_SIMD __m128i pack_u16(Words values) {
  const auto wide = __m256i(values);
  return _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

MINITE_SIMD void narrow_u8(void* target, Words values) {
  const __m128i halves = pack_u16(values);
  _mm_storeu_si64(target, _mm_packus_epi16(halves, halves));
}

MINITE_SIMD void narrow_u16(void* target, Words values) {
  _mm_storeu_si128(static_cast<__m128i*>(target), pack_u16(values));
}

MINITE_SIMD Floats load_e4m3_over_256(const uint8_t* source) {
  const __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(source)), 7);
  return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), halves));
}

MINITE_SIMD Bytes look_up(const uint8_t* table, Bytes indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Bytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(indices)));
}

// Eight products of at most 24 * 12 fit a 16-bit lane, so the sums widen only once.
MINITE_SIMD Ints dot_bytes(const Bytes (&lanes)[4], const int8_t* x) {
  __m256i sum = _mm256_setzero_si256();
  for (int64_t i = 0; i < 4; ++i) {
    const __m256i four = _mm256_set1_epi32(read<int32_t>(x + 4 * i));
    sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(__m256i(lanes[i]), four));
  }
  return Ints(_mm256_madd_epi16(sum, _mm256_set1_epi16(1)));
}

MINITE_SIMD_END
