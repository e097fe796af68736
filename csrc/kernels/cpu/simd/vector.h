// Vector arithmetic on top of one instruction set's primitives.
//
// Results must not depend on the vector width. Work either keeps lanes apart, or is summed through
// kSumLanes running sums that fold in one fixed tree.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>

#include "format/scalar.h"
#include "kernels/cpu/simd/target.h"
#include MINITE_PRIMITIVES

MINITE_SIMD_BEGIN

inline constexpr int kSumLanes = 16;
inline constexpr int kSumVectors = kSumLanes / kWidth;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }
constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

// Subtracting zero, unlike adding it, keeps every value, so it compiles to a plain broadcast.
MINITE_SIMD Floats splat(float value) { return value - Floats{}; }
MINITE_SIMD Words bits(Floats values) { return as<Words>(values); }
MINITE_SIMD Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
MINITE_SIMD Ints truncate(Floats values) { return __builtin_convertvector(values, Ints); }
MINITE_SIMD Floats abs(Floats values) { return as<Floats>(bits(values) & 0x7FFFFFFFU); }

MINITE_SIMD Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

// For values without a sign bit, compared as integers: NaN counts as the largest.
MINITE_SIMD Floats larger(Floats a, Floats b) {
  const Ints x = as<Ints>(a);
  const Ints y = as<Ints>(b);
  return as<Floats>(x > y ? x : y);
}

MINITE_SIMD Floats smaller(Floats a, Floats b) {
  const Ints x = as<Ints>(a);
  const Ints y = as<Ints>(b);
  return as<Floats>(x < y ? x : y);
}

// As to_bf16(), in the low half of each lane.
MINITE_SIMD Words bf16_bits(Floats values) {
  const Words raw = bits(values);
  const Words rounded = (raw + 0x7FFFU + ((raw >> 16) & 1U)) >> 16;
  return as<Ints>(abs(values)) > 0x7F800000 ? Words{} + 0x7FC0U : rounded;
}

// The two BF16 values of each lane.
MINITE_SIMD Floats first_of_pair(Words pairs) { return as<Floats>(pairs << 16); }
MINITE_SIMD Floats second_of_pair(Words pairs) { return as<Floats>(pairs & 0xFFFF0000U); }

MINITE_SIMD Floats round_to_bf16(Floats values) { return first_of_pair(bf16_bits(values)); }

MINITE_SIMD Floats load(const float* source) { return read<Floats>(source); }
MINITE_SIMD Floats load(const Bf16* source) { return first_of_pair(widen_u16(source)); }
MINITE_SIMD void store(float* target, Floats values) { write(target, values); }
MINITE_SIMD void store(Bf16* target, Floats values) { narrow_u16(target, bf16_bits(values)); }

// These two touch at most `count` elements. Lanes past them load as zero.
template <typename T>
MINITE_SIMD Floats load(const T* source, int64_t count) {
  if (count >= kWidth) [[likely]]
    return load(source);
  T padded[kWidth] = {};
  if (count > 0) std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

template <typename T>
MINITE_SIMD void store(T* target, Floats values, int64_t count) {
  if (count >= kWidth) [[likely]]
    return store(target, values);
  T padded[kWidth];
  store(padded, values);
  if (count > 0) std::memcpy(target, padded, count * sizeof(T));
}

// The address may be past the end of an array, so it is not formed as a pointer into one.
MINITE_SIMD void prefetch(const void* base, int64_t bytes_ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes_ahead));
  asm volatile("");  // or GCC deletes a loop that only prefetches
}

// Takes kWidth records of Fields words, and leaves field i of every record in vector i.
template <int Fields>
MINITE_SIMD void deinterleave(Words (&vectors)[Fields]) {
#pragma GCC unroll 4
  for (int step = 1; step < Fields; step *= 2) {
    Words next[Fields];
    for (int i = 0; i < Fields / 2; ++i) {
      next[i] = even(vectors[2 * i], vectors[2 * i + 1]);
      next[Fields / 2 + i] = odd(vectors[2 * i], vectors[2 * i + 1]);
    }
    for (int i = 0; i < Fields; ++i) vectors[i] = next[i];
  }
}

// The sums of neighbouring lanes: those of a, then those of b.
MINITE_SIMD Floats add_neighbours(Floats a, Floats b) {
  return as<Floats>(even(bits(a), bits(b))) + as<Floats>(odd(bits(a), bits(b)));
}

// Adds neighbours until Count vectors are one: lane i then sums floats [i * Count, (i + 1) *
// Count).
template <int Count>
MINITE_SIMD Floats fold(const Floats* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    return add_neighbours(fold<Count / 2>(vectors), fold<Count / 2>(vectors + Count / 2));
  }
}

// The total of kSumLanes running sums.
MINITE_SIMD float total(const Floats* sums) {
  Floats folded = fold<kSumVectors>(sums);
  for (int lanes = kWidth; lanes > 1; lanes /= 2) folded = add_neighbours(folded, folded);
  return folded[0];
}

// Sums term(i), which gives the terms from i on, up to `count` rounded up to kSumLanes.
template <typename Term>
MINITE_SIMD float sum_over(int64_t count, Term term) {
  Floats sums[kSumVectors] = {};
  for (int64_t i = 0; i < count; i += kSumLanes) {
    for (int64_t part = 0; part < kSumVectors; ++part) sums[part] += term(i + part * kWidth);
  }
  return total(sums);
}

MINITE_SIMD Floats max(Floats a, Floats b) { return a > b ? a : b; }

// The largest lane. With a NaN among them the result depends on the width.
MINITE_SIMD float max_lane(Floats values) {
  for (int lanes = kWidth; lanes > 1; lanes /= 2) {
    const Words raw = bits(values);
    values = max(as<Floats>(even(raw, raw)), as<Floats>(odd(raw, raw)));
  }
  return values[0];
}

// The largest magnitude, or NaN if there is one. `count` is a multiple of 16.
template <typename T>
MINITE_SIMD float amax_of(const T* values, int64_t count) {
  Floats largest{};
  for (int64_t i = 0; i < count; i += kWidth) largest = larger(largest, abs(load(values + i)));
  for (int lanes = kWidth; lanes > 1; lanes /= 2) {
    const Words raw = bits(largest);
    largest = larger(as<Floats>(even(raw, raw)), as<Floats>(odd(raw, raw)));
  }
  return largest[0];
}

#ifndef MINITE_NATIVE_DOT_PAIRS
// Adds the products of each lane's two BF16 values, in the order of AVX-512's vdpbf16ps.
MINITE_SIMD Floats dot_pairs(Words a, Words b, Floats sum) {
  return fma(first_of_pair(a), first_of_pair(b), fma(second_of_pair(a), second_of_pair(b), sum));
}
#endif

// Within 2 units in the last place. It is 0 below -87 and infinite from 88.4 on; NaN stays NaN.
MINITE_SIMD Floats exp(Floats x) {
  const Floats limited = x > 89.0F ? splat(89.0F) : x;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  const Floats shifted = fma(limited, splat(1.442695041F), splat(0x1.8p23F));
  const Floats whole = shifted - 0x1.8p23F;
  const Floats rest = fma(whole, splat(2.12194440e-4F), fma(whole, splat(-0.693359375F), limited));
  Floats series = splat(1.0F / 5040);
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = fma(series, rest, splat(term));
  return x < -87.0F ? Floats{} : series * as<Floats>((bits(shifted) + 127U) << 23);
}

MINITE_SIMD_END
