#include "kernels/cpu/tuned/multiply.h"

MINITE_SIMD_BEGIN
namespace {

constexpr int kTileRows = 6;

// Adds the products of one value of a with a vector of b.
template <typename T>
MINITE_SIMD Floats add_products(float a, const T* b, Floats sums) {
  return fma(splat(a), load(b), sums);
}

#ifdef MINITE_NATIVE_DOT_PAIRS
MINITE_SIMD Floats add_products(Pair a, const Pair* b, Floats sums) {
  return dot_pairs(Words{} + a, read<Words>(b), sums);
}
#endif

template <int Rows, int Vectors, typename A, typename T>
MINITE_SIMD void multiply_tile(const ProductShape& shape, Strided<const A> a, Strided<const T> b,
                               Strided<float> c) {
  Floats sums[Rows][Vectors];
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{Rows} * Vectors; ++i) {
    const float* start = c.row(i / Vectors) + i % Vectors * kWidth;
    sums[i / Vectors][i % Vectors] = shape.add ? load(start) : Floats{};
  }
  for (int64_t step = 0; step < shape.depth; ++step) {
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < Vectors; ++v)
        sums[row][v] = add_products(a.row(row)[step], b.row(step) + v * kWidth, sums[row][v]);
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{Rows} * Vectors; ++i)
    store(c.row(i / Vectors) + i % Vectors * kWidth, sums[i / Vectors][i % Vectors]);
}

// Takes as many tiles of Rows as fit, and leaves the rest to a smaller size.
template <int Rows, typename A, typename T>
void multiply_rows(ProductShape shape, Strided<const A> a, Strided<const T> b, Strided<float> c) {
  for (; shape.rows >= Rows; shape.rows -= Rows, a = a.from(Rows, 0), c = c.from(Rows, 0)) {
    int64_t column = 0;
    for (; column + kTileColumns <= shape.columns; column += kTileColumns)
      multiply_tile<Rows, kTileVectors>(shape, a, b.from(0, column), c.from(0, column));
    for (; column < shape.columns; column += kWidth)
      multiply_tile<Rows, 1>(shape, a, b.from(0, column), c.from(0, column));
  }
  if constexpr (Rows > 1) {
    if (shape.rows > 0) multiply_rows<Rows - 1>(shape, a, b, c);
  }
}

}  // namespace

void multiply(ProductShape shape, Strided<const float> a, Strided<const float> b,
              Strided<float> c) {
  multiply_rows<kTileRows>(shape, a, b, c);
}

void multiply(ProductShape shape, Strided<const float> a, Strided<const Bf16> b, Strided<float> c) {
  multiply_rows<kTileRows>(shape, a, b, c);
}

#ifdef MINITE_NATIVE_DOT_PAIRS
void multiply(ProductShape shape, Strided<const Pair> a, Strided<const Pair> b, Strided<float> c) {
  multiply_rows<kTileRows>(shape, a, b, c);
}
#endif

MINITE_SIMD_END
