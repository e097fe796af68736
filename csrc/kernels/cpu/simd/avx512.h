// The primitives of simd/portable.h for AVX-512.
#pragma once

// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernels/cpu/simd/target.h"

MINITE_SIMD_BEGIN

inline constexpr int kRegisters = 32;

MINITE_SIMD Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

MINITE_SIMD Words every_second(Words a, Words b, uint32_t first) {
  const Words lanes = Words{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30} + first;
  return Words(_mm512_permutex2var_epi32(__m512i(a), __m512i(lanes), __m512i(b)));
}

MINITE_SIMD Words even(Words a, Words b) { return every_second(a, b, 0); }
MINITE_SIMD Words odd(Words a, Words b) { return every_second(a, b, 1); }

// Half a vector from each address. Only a vector wider than a block of BF16 values needs this.
MINITE_SIMD Words join(const void* low, const void* high) {
  const __m512i first = _mm512_castsi256_si512(_mm256_loadu_epi32(low));
  return Words(_mm512_inserti64x4(first, _mm256_loadu_epi32(high), 1));
}

MINITE_SIMD Words widen_u8(const void* source) {
  return Words(_mm512_cvtepu8_epi32(_mm_loadu_epi8(source)));
}

MINITE_SIMD Words widen_u16(const void* source) {
  return Words(_mm512_cvtepu16_epi32(_mm256_loadu_epi16(source)));
}

MINITE_SIMD void narrow_u8(void* target, Words values) {
  _mm_storeu_epi8(target, _mm512_cvtepi32_epi8(__m512i(values)));
}

MINITE_SIMD void narrow_u16(void* target, Words values) {
  _mm256_storeu_epi16(target, _mm512_cvtepi32_epi16(__m512i(values)));
}

MINITE_SIMD Floats load_e4m3_over_256(const uint8_t* source) {
  const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_epi8(source)), 7);
  return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), halves));
}

MINITE_SIMD Bytes look_up(const uint8_t* table, Bytes indices) {
  const __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_epi8(table));
  return Bytes(_mm512_shuffle_epi8(entries, __m512i(indices)));
}

MINITE_SIMD Ints dot_bytes(const Bytes (&lanes)[4], const int8_t* x) {
  __m512i sum = _mm512_setzero_si512();
  for (int64_t i = 0; i < 4; ++i)
    sum = _mm512_dpbusd_epi32(sum, __m512i(lanes[i]), _mm512_set1_epi32(read<int32_t>(x + 4 * i)));
  return Ints(sum);
}

#ifdef MINITE_ISA_AVX512_BF16
#define MINITE_NATIVE_DOT_PAIRS
MINITE_SIMD Floats dot_pairs(Words a, Words b, Floats sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#endif

MINITE_SIMD_END
