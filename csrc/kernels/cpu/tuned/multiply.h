// A small FP32 matrix product, for operands that sit in cache.
#pragma once

#include "kernels/cpu/tuned/families.h"

MINITE_SIMD_BEGIN

// The width of a register tile.
inline constexpr int kTileVectors = kRegisters / 8;
inline constexpr int kTileColumns = kTileVectors * kWidth;

template <typename T>
struct Strided {
  T* data;
  int64_t stride;

  [[nodiscard]] MINITE_SIMD T* row(int64_t index) const { return data + index * stride; }
  [[nodiscard]] MINITE_SIMD Strided from(int64_t first_row, int64_t first_column) const {
    return {row(first_row) + first_column, stride};
  }
};

struct ProductShape {
  int64_t rows;
  int64_t columns;  // a multiple of kWidth
  int64_t depth;
  bool add;  // continues from the values in c, not from zero
};

// c = a b. Each element is one chain of FMAs in depth order, wherever it falls in a tile.
void multiply(ProductShape shape, Strided<const float> a, Strided<const float> b, Strided<float> c);
void multiply(ProductShape shape, Strided<const float> a, Strided<const Bf16> b, Strided<float> c);

#ifdef MINITE_NATIVE_DOT_PAIRS
// Two BF16 values, of which dot_pairs() adds the upper half's product first.
using Pair = uint32_t;

// The same chain, two values a step, but subnormals count as zero. `depth` counts pairs.
void multiply(ProductShape shape, Strided<const Pair> a, Strided<const Pair> b, Strided<float> c);
#endif

MINITE_SIMD_END
