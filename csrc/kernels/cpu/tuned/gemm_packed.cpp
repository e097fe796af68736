// GEMMs on packed 4-bit and 8-bit weights. They give the reference back end's bits.
#include <bit>
#include <type_traits>

#include "kernels/cpu/tuned/gemm.h"
#include "kernels/cpu/tuned/quantize.h"

MINITE_SIMD_BEGIN
namespace {

constexpr int64_t kPrefetchBytes = 4096;

// One vector of columns of a WeightBlock.
struct ExpandedBlock {
  Bytes codes[4];
  Floats scale;  // divided by 256
};

// The hardware's prefetcher stops at each page border, and few rows leave nothing to hide that.
template <typename Block>
MINITE_SIMD void fetch_ahead(const Block& block) {
  for (int64_t at = 0; at < int64_t{sizeof block}; at += kCacheLine)
    prefetch(&block, kPrefetchBytes + at);
}

MINITE_SIMD void expand(const WeightBlock& block, ExpandedBlock (&out)[kTileVectors]) {
  fetch_ahead(block);
#pragma GCC unroll 4
  for (int64_t v = 0; v < kTileVectors; ++v) {
    expand_codes(read<Words>(block.codes[0] + v * kWidth), out[v].codes[0], out[v].codes[1]);
    expand_codes(read<Words>(block.codes[1] + v * kWidth), out[v].codes[2], out[v].codes[3]);
    out[v].scale = load_e4m3_over_256(block.scales + v * kWidth);
  }
}

template <typename Block>
const Block* weight_strip(const GemmArgs& args, int64_t strip) {
  return static_cast<const Block*>(args.weight) + strip * (args.k / kBlockSize);
}

// A block's product and both its scalings are exact, so the only rounding is that of the running
// sum, once a block. The weights stay in registers and the sums in L1, which suits any row count.
void multiply_integers(const GemmArgs& args, int64_t panel, int64_t strip) {
  const Strided<ActivationBlock> x = activation_panel(args.x, args.rows, args.k, panel);
  const int64_t rows = x.stride;
  const auto* weights = weight_strip<WeightBlock>(args, strip);
  alignas(kCacheLine) float sums[kPanelRows][kTileColumns];
  std::memset(sums, 0, rows * sizeof sums[0]);
  for (int64_t block = 0; block < args.k / kBlockSize; ++block) {
    ExpandedBlock columns[kTileVectors];
    expand(weights[block], columns);
    for (int64_t row = 0; row < rows; ++row) {
      const ActivationBlock& left = x.row(block)[row];
      const Floats scale = splat(left.scale);
      const Floats offset = splat(left.offset);
      Floats products[kTileVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v)
        products[v] = fma(to_floats(dot_bytes(columns[v].codes, left.codes)), scale, offset);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kTileVectors; ++v) {
        float* sum = sums[row] + v * kWidth;
        store(sum, fma(products[v], columns[v].scale, load(sum)));
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row)
    finish_row(args, panel * kPanelRows + row, strip * kTileColumns, sums[row], kTileColumns);
}

// Decoded operands are floats or, where the processor multiplies BF16, pairs of them.
template <typename T>
constexpr int64_t kValuesIn = std::is_same_v<T, float> ? 1 : 2;

// Writes values i and i + 1 of a vector of columns, which are exact in BF16, into a decoded block.
template <typename T>
MINITE_SIMD void store_two(T* out, int64_t i, Floats first, Floats second) {
  if constexpr (kValuesIn<T> == 1) {
    store(out + i * kTileColumns, first);
    store(out + (i + 1) * kTileColumns, second);
  } else {
    write(out + i / 2 * kTileColumns, bits(first) | (bits(second) >> 16));
  }
}

// Writes code * scale, [kBlockSize, kTileColumns].
template <typename T>
MINITE_SIMD void decode_block(const WeightBlock& block, T* out) {
  ExpandedBlock columns[kTileVectors];
  expand(block, columns);
#pragma GCC unroll 4
  for (int64_t v = 0; v < kTileVectors; ++v) {
    const Floats scale = columns[v].scale * 128.0F;
    const Floats offset = scale * float{-kCodeOffset};
    Floats values[2];
#pragma GCC unroll 16
    for (int64_t i = 0; i < kBlockSize; ++i) {
      const Words four = as<Words>(columns[v].codes[i / 8 * 2 + i % 2]);
      const Ints code = as<Ints>((four >> static_cast<int>(i % 8 / 2 * 8)) & 0xFFU);
      values[i % 2] = fma(to_floats(code), scale, offset);
      if (i % 2 == 1) store_two(out + v * kWidth, i - 1, values[0], values[1]);
    }
  }
}

// Writes the values divided by 256.
template <typename T>
MINITE_SIMD void decode_block(const Fp8Block& block, T* out) {
  fetch_ahead(block);
  for (int64_t i = 0; i < kBlockSize; i += 2) {
#pragma GCC unroll 4
    for (int64_t at = 0; at < kTileColumns; at += kWidth) {
      store_two(out + at, i, load_e4m3_over_256(block.bytes[i] + at),
                load_e4m3_over_256(block.bytes[i + 1] + at));
    }
  }
}

template <typename T>
void widen_activations(const Bf16* source, int64_t count, T* out) {
  if constexpr (kValuesIn<T> == 1) {
    for (int64_t i = 0; i < count; i += kWidth) store(out + i, load(source + i));
  } else {
    for (int64_t i = 0; i < count / 2; ++i) out[i] = std::rotl(read<T>(source + 2 * i), 16);
  }
}

template <typename Block, typename T>
void multiply_decoded(const GemmArgs& args, const T* x, int64_t panel, int64_t strip) {
  constexpr int64_t kValues = kValuesIn<T>;
  constexpr int64_t kDecoded = 4096;  // fills half of L1
  constexpr int64_t kDepth = kDecoded / kTileColumns * kValues;
  const int64_t rows = std::min(kPanelRows, args.rows - panel * kPanelRows);
  const Block* weights = weight_strip<Block>(args, strip);
  alignas(kCacheLine) T decoded[kDecoded];
  alignas(kCacheLine) float sums[kPanelRows * kTileColumns];
  for (int64_t first = 0; first < args.k; first += kDepth) {
    const int64_t depth = std::min(kDepth, args.k - first);
    for (int64_t i = 0; i < depth; i += kBlockSize)
      decode_block(weights[(first + i) / kBlockSize], decoded + i / kValues * kTileColumns);
    multiply({rows, kTileColumns, depth / kValues, first > 0},
             Strided<const T>{x + first / kValues, args.k / kValues},
             Strided<const T>{decoded, kTileColumns}, {sums, kTileColumns});
  }
  if constexpr (std::is_same_v<Block, Fp8Block>) {
    for (int64_t i = 0; i < rows * kTileColumns; i += kWidth)
      store(sums + i, load(sums + i) * 256.0F);
  }
  for (int64_t row = 0; row < rows; ++row) {
    finish_row(args, panel * kPanelRows + row, strip * kTileColumns, sums + row * kTileColumns,
               kTileColumns);
  }
}

int64_t tile_cycles(const GemmArgs& args) {
  return (std::min(args.rows, kPanelRows) + 8) * args.k * kTileVectors / 4;
}

template <typename Block, typename T>
void decode_and_multiply(const GemmArgs& args) {
  const int64_t strips = ceil_div(args.n, kTileColumns);
  const int64_t tiles = ceil_div(args.rows, kPanelRows) * strips;
  parallel_for(tiles, 2 * tile_cycles(args), [&](int64_t begin, int64_t end) {
    const Scratch<T> x(std::min(args.rows, kPanelRows) * args.k / kValuesIn<T>);
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t panel = tile / strips;
      if (tile == begin || tile % strips == 0) {
        const int64_t first = panel * kPanelRows;
        widen_activations(static_cast<const Bf16*>(args.x.data) + first * args.k,
                          std::min(kPanelRows, args.rows - first) * args.k, x.at());
      }
      multiply_decoded<Block, T>(args, x.at(), panel, tile % strips);
    }
  });
}

}  // namespace

void gemm_w4a4(const GemmArgs& args) {
  const int64_t strips = ceil_div(args.n, kTileColumns);
  const int64_t tiles = ceil_div(args.rows, kPanelRows) * strips;
  parallel_for(tiles, tile_cycles(args), [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile)
      multiply_integers(args, tile / strips, tile % strips);
  });
}

void gemm_decoded(const GemmArgs& args) {
  // FP8 activations give no subnormal product or sum, so pairs have the bits of floats.
#ifdef MINITE_NATIVE_DOT_PAIRS
  using ForFp8 = Pair;
#else
  using ForFp8 = float;
#endif
  if (args.format.weights == NumberFormat::kFp8) return decode_and_multiply<Fp8Block, ForFp8>(args);
  if (args.format.activations == NumberFormat::kFp8)
    return decode_and_multiply<WeightBlock, ForFp8>(args);
  decode_and_multiply<WeightBlock, float>(args);
}

MINITE_SIMD_END
