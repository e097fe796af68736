// The BF16 GEMM, on plain [n, k] weights, so that a tied head needs no copy.
//
// Every output is kSumLanes running sums along K, each taking one pair of values in 16, folded in a
// fixed tree. The tile sizes change with the row count and the instruction set; that order does
// not.
#include "kernels/cpu/simd/subnormals.h"
#include "kernels/cpu/tuned/gemm.h"

MINITE_SIMD_BEGIN
namespace {

constexpr int64_t kStep = int64_t{2} * kSumLanes;
constexpr int kGroupColumns = 16;
#ifdef MINITE_NATIVE_DOT_PAIRS
constexpr int kMostRows = 6;
#else
constexpr int kMostRows = 4;  // split pairs take twice the registers
#endif
constexpr int64_t kPanelBytes = 192 << 10;  // activations that stay in L2 while the weights pass

// Only `count` values exist: the last step is half empty when k is an odd multiple of 16.
MINITE_SIMD Words load_pairs(const Bf16* source, int64_t count) {
  if (count >= int64_t{2} * kWidth) return read<Words>(source);
  Words pairs{};
  if (kWidth > kBlockSize / 2 && count > 0) std::memcpy(&pairs, source, sizeof pairs / 2);
  return pairs;
}

template <int Rows, int Columns>
MINITE_SIMD void add_step(const Bf16* x, const Bf16* weights, int64_t k, int64_t count,
                          Floats (&sums)[Rows][Columns]) {
  Words right[Columns];
#pragma GCC unroll 8
  for (int column = 0; column < Columns; ++column)
    right[column] = load_pairs(weights + column * k, count);
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
    const Words left = load_pairs(x + row * k, count);
#pragma GCC unroll 8
    for (int column = 0; column < Columns; ++column)
      sums[row][column] = dot_pairs(left, right[column], sums[row][column]);
  }
}

// Rows [row, end) times kGroupColumns rows of the weight.
template <int Rows>
void multiply_group(const GemmArgs& args, int64_t row, int64_t end, const Bf16* weights,
                    int64_t first_column) {
  constexpr int kColumns = Rows == 1 ? 8 : Rows == 2 ? 4 : kRegisters / 8;
  const int64_t k = args.k;
  const int64_t whole = k / kStep * kStep;
  // The next group's weights are fetched in address order, evenly over this group's work.
  constexpr int kLines = ceil_div(kColumns * sizeof(Words), kCacheLine);
  const int64_t pace =
      ceil_div(kColumns * sizeof(Words), kLines * std::max<int64_t>((end - row) / Rows, 1));
  int64_t ahead = kGroupColumns * k * int64_t{sizeof(Bf16)};
  for (; row + Rows <= end; row += Rows) {
    const Bf16* x = static_cast<const Bf16*>(args.x.data) + row * k;
    Floats lanes[Rows][kGroupColumns * kSumVectors];
    for (int column = 0; column < kGroupColumns; column += kColumns) {
      for (int64_t part = 0; part < kSumVectors; ++part) {
        const Bf16* right = weights + column * k;
        const int64_t first = 2 * part * kWidth;
        Floats sums[Rows][kColumns] = {};
        for (int64_t at = first; at < whole; at += kStep) {
          for (int line = 0; line < kLines; ++line, ahead += pace) prefetch(weights, ahead);
          add_step(x + at, right + at, k, kStep, sums);
        }
        if (whole < k) {
          const int64_t at = std::min(whole + first, k);
          add_step(x + at, right + at, k, k - at, sums);
        }
#pragma GCC unroll 24
        for (int i = 0; i < Rows * kColumns; ++i)
          lanes[i / kColumns][(column + i % kColumns) * kSumVectors + part] =
              sums[i / kColumns][i % kColumns];
      }
    }
#pragma GCC unroll 1
    for (int i = 0; i < Rows; ++i) {
      float totals[kGroupColumns];
      for (int64_t column = 0; column < kGroupColumns; column += kWidth)
        store(totals + column, fold<kSumLanes>(lanes[i] + column * kSumVectors));
      finish_row(args, row + i, first_column, totals, kGroupColumns);
    }
  }
  if constexpr (Rows > 1) {
    if (row < end) multiply_group<Rows - 1>(args, row, end, weights, first_column);
  }
}

void multiply_columns(const GemmArgs& args, int64_t row, int64_t end, int64_t first_column) {
  const Bf16* weights = static_cast<const Bf16*>(args.weight) + first_column * args.k;
  const int64_t columns = args.n - first_column;
  if (columns >= kGroupColumns) {
    multiply_group<kMostRows>(args, row, end, weights, first_column);
    return;
  }
  const Scratch<Bf16> padded(kGroupColumns * args.k);
  std::fill(std::copy_n(weights, columns * args.k, padded.at()), padded.at(kGroupColumns * args.k),
            Bf16{0});
  multiply_group<kMostRows>(args, row, end, padded.at(), first_column);
}

}  // namespace

void gemm_bf16(const GemmArgs& args) {
  if (args.rows == 0) return;
  const int64_t most_rows = std::max<int64_t>(kPanelBytes / (2 * args.k), 16);
  const int64_t panel_rows =
      round_up(ceil_div(args.rows, ceil_div(args.rows, most_rows)), kMostRows);
  const int64_t groups = ceil_div(args.n, kGroupColumns);
  const int64_t tiles = ceil_div(args.rows, panel_rows) * groups;
  parallel_for(tiles, (panel_rows + 8) * args.k / 2, [&](int64_t begin, int64_t end) {
    // vdpbf16ps always flushes, so the FMAs that stand in for it must too.
    const FlushSubnormals flush;
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t row = tile / groups * panel_rows;
      multiply_columns(args, row, std::min(row + panel_rows, args.rows),
                       tile % groups * kGroupColumns);
    }
  });
}

MINITE_SIMD_END
