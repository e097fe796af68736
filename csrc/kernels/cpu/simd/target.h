// Selects the instruction set of one compilation of the kernels, and defines its vector types.
//
// The set is switched on by pragma, between MINITE_SIMD_BEGIN and MINITE_SIMD_END, and not by a
// compiler flag. A flag would also apply to inline functions from shared headers, and the linker
// could then keep their AVX-512 copies for callers on any processor.
#pragma once

#include <cstdint>

#if defined(MINITE_ISA_AVX512_BF16)
#define MINITE_ISA avx512_bf16
#define MINITE_ISA_TITLE "AVX-512 VNNI and BF16"
#define MINITE_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16"
#define MINITE_PRIMITIVES "kernels/cpu/simd/avx512.h"
#define MINITE_VECTOR_BYTES 64
#elif defined(MINITE_ISA_AVX512)
#define MINITE_ISA avx512
#define MINITE_ISA_TITLE "AVX-512 VNNI"
#define MINITE_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#define MINITE_PRIMITIVES "kernels/cpu/simd/avx512.h"
#define MINITE_VECTOR_BYTES 64
#elif defined(MINITE_ISA_AVX2)
#define MINITE_ISA avx2
#define MINITE_ISA_TITLE "AVX2"
#define MINITE_TARGET "avx2,fma,f16c"
#define MINITE_PRIMITIVES "kernels/cpu/simd/avx2.h"
#define MINITE_VECTOR_BYTES 32
#elif defined(MINITE_ISA_NEON)
#define MINITE_ISA neon
#define MINITE_ISA_TITLE "NEON dot product"
#define MINITE_TARGET "arch=armv8.2-a+dotprod"
#define MINITE_PRIMITIVES "kernels/cpu/simd/neon.h"
#define MINITE_VECTOR_BYTES 16
#else
#define MINITE_ISA portable
#define MINITE_ISA_TITLE "portable C++"
#define MINITE_PRIMITIVES "kernels/cpu/simd/portable.h"
#define MINITE_VECTOR_BYTES 16
#endif

#define MINITE_PRAGMA(text) _Pragma(#text)
#if !defined(MINITE_TARGET)
#define MINITE_PUSH_TARGET(features)
#define MINITE_POP_TARGET
#elif defined(__clang__)
#define MINITE_PUSH_TARGET(features) \
  MINITE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define MINITE_POP_TARGET MINITE_PRAGMA(clang attribute pop)
#else
#define MINITE_PUSH_TARGET(features) \
  MINITE_PRAGMA(GCC push_options) MINITE_PRAGMA(GCC target(features))
#define MINITE_POP_TARGET MINITE_PRAGMA(GCC pop_options)
#endif

// No #include may stand between these two.
#define MINITE_SIMD_BEGIN           \
  MINITE_PUSH_TARGET(MINITE_TARGET) \
  namespace minite::cpu::MINITE_ISA {
#define MINITE_SIMD_END \
  }                     \
  MINITE_POP_TARGET

#define MINITE_SIMD inline __attribute__((always_inline))

MINITE_SIMD_BEGIN

inline constexpr int kWidth = MINITE_VECTOR_BYTES / 4;

// Operators and ?: work lane by lane. A comparison gives Ints, all ones where it holds.
using Floats = float __attribute__((vector_size(MINITE_VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(MINITE_VECTOR_BYTES)));
using Words = uint32_t __attribute__((vector_size(MINITE_VECTOR_BYTES)));
using Bytes = uint8_t __attribute__((vector_size(MINITE_VECTOR_BYTES)));

template <typename To, typename From>
MINITE_SIMD To as(From value) {
  return __builtin_bit_cast(To, value);
}

// Reads any type from memory of any alignment.
template <typename T>
MINITE_SIMD T read(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <typename T>
MINITE_SIMD void write(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

MINITE_SIMD_END
