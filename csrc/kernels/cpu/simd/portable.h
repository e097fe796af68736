// The primitives that each instruction set provides, in plain C++. This file defines their meaning.
#pragma once

#include <cmath>

#include "kernels/cpu/simd/target.h"

MINITE_SIMD_BEGIN

inline constexpr int kRegisters = 16;

MINITE_SIMD Floats fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kWidth; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

// The even lanes of a, then those of b; and likewise the odd ones.
MINITE_SIMD Words even(Words a, Words b) { return Words{a[0], a[2], b[0], b[2]}; }
MINITE_SIMD Words odd(Words a, Words b) { return Words{a[1], a[3], b[1], b[3]}; }

// One value for each lane, from and to memory. A narrowed value must fit.
MINITE_SIMD Words widen_u8(const void* source) {
  const auto* bytes = static_cast<const uint8_t*>(source);
  return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
}

MINITE_SIMD Words widen_u16(const void* source) {
  using Halves = uint16_t __attribute__((vector_size(2 * kWidth)));
  return __builtin_convertvector(read<Halves>(source), Words);
}

MINITE_SIMD void narrow_u8(void* target, Words values) {
  for (int i = 0; i < kWidth; ++i) static_cast<uint8_t*>(target)[i] = values[i];
}

MINITE_SIMD void narrow_u16(void* target, Words values) {
  using Halves = uint16_t __attribute__((vector_size(2 * kWidth)));
  write(target, __builtin_convertvector(values, Halves));
}

// E4M3 bytes, divided by 256: what their bits mean as FP16.
MINITE_SIMD Floats load_e4m3_over_256(const uint8_t* source) {
  const Words bytes = widen_u8(source);
  const Ints field = as<Ints>(bytes & 0x7FU);
  const Floats magnitude = field < 8 ? __builtin_convertvector(field, Floats) * 0x1p-17F
                                     : as<Floats>((field + (112 << 3)) << 20);
  return as<Floats>(as<Words>(magnitude) | ((bytes & 0x80U) << 24));
}

// Replaces each byte, which is below 16, with its entry in the table.
MINITE_SIMD Bytes look_up(const uint8_t* table, Bytes indices) {
  for (int i = 0; i < 4 * kWidth; ++i) indices[i] = table[indices[i]];
  return indices;
}

// Each lane's 16 bytes (4 in each vector, in 0..24) times the 16 bytes of x (in -12..12), summed.
MINITE_SIMD Ints dot_bytes(const Bytes (&lanes)[4], const int8_t* x) {
  Ints sum{};
  for (int i = 0; i < 16; ++i)
    sum += as<Ints>((as<Words>(lanes[i / 4]) >> (8 * (i % 4))) & 0xFFU) * int32_t{x[i]};
  return sum;
}

MINITE_SIMD_END
