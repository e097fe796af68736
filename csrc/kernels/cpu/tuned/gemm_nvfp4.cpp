// GEMMs on packed 4-bit weights. They give the reference back end's bits.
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

MINITE_SIMD void expand(const WeightBlock& block, ExpandedBlock (&out)[kTileVectors]) {
  // The hardware's prefetcher stops at each page border, and few rows leave nothing to hide that.
  for (int64_t at = 0; at < int64_t{sizeof block}; at += kCacheLine)
    prefetch(&block, kPrefetchBytes + at);
#pragma GCC unroll 4
  for (int64_t v = 0; v < kTileVectors; ++v) {
    expand_codes(read<Words>(block.codes[0] + v * kWidth), out[v].codes[0], out[v].codes[1]);
    expand_codes(read<Words>(block.codes[1] + v * kWidth), out[v].codes[2], out[v].codes[3]);
    out[v].scale = load_e4m3_over_256(block.scales + v * kWidth);
  }
}

const WeightBlock* weight_strip(const GemmArgs& args, int64_t strip) {
  return static_cast<const WeightBlock*>(args.weight) + strip * (args.k / kBlockSize);
}

// A block's product and both its scalings are exact, so the only rounding is that of the running
// sum, once a block. The weights stay in registers and the sums in L1, which suits any row count.
void multiply_integers(const GemmArgs& args, int64_t panel, int64_t strip) {
  const Strided<ActivationBlock> x = activation_panel(args.x, args.rows, args.k, panel);
  const int64_t rows = x.stride;
  const WeightBlock* weights = weight_strip(args, strip);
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

// Writes code * scale as FP32, [kBlockSize, kTileColumns].
MINITE_SIMD void decode_block(const WeightBlock& block, float* out) {
  ExpandedBlock columns[kTileVectors];
  expand(block, columns);
#pragma GCC unroll 4
  for (int64_t v = 0; v < kTileVectors; ++v) {
    const Floats scale = columns[v].scale * 128.0F;
    const Floats offset = scale * float{-kCodeOffset};
#pragma GCC unroll 16
    for (int64_t i = 0; i < kBlockSize; ++i) {
      const Words four = as<Words>(columns[v].codes[i / 8 * 2 + i % 2]);
      const Ints code = as<Ints>((four >> static_cast<int>(i % 8 / 2 * 8)) & 0xFFU);
      store(out + i * kTileColumns + v * kWidth, fma(to_floats(code), scale, offset));
    }
  }
}

void multiply_floats(const GemmArgs& args, const float* x, int64_t panel, int64_t strip) {
  constexpr int64_t kDepth = 4096 / kTileColumns;  // decoded weights fill half of L1
  const int64_t rows = std::min(kPanelRows, args.rows - panel * kPanelRows);
  const WeightBlock* weights = weight_strip(args, strip);
  alignas(kCacheLine) float decoded[kDepth * kTileColumns];
  alignas(kCacheLine) float sums[kPanelRows * kTileColumns];
  for (int64_t first = 0; first < args.k; first += kDepth) {
    const int64_t depth = std::min(kDepth, args.k - first);
    for (int64_t i = 0; i < depth; i += kBlockSize)
      decode_block(weights[(first + i) / kBlockSize], decoded + i * kTileColumns);
    multiply({rows, kTileColumns, depth, first > 0}, {x + first, args.k},
             Strided<const float>{decoded, kTileColumns}, {sums, kTileColumns});
  }
  for (int64_t row = 0; row < rows; ++row) {
    finish_row(args, panel * kPanelRows + row, strip * kTileColumns, sums + row * kTileColumns,
               kTileColumns);
  }
}

int64_t tile_cycles(const GemmArgs& args) {
  return (std::min(args.rows, kPanelRows) + 8) * args.k * kTileVectors / 4;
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

void gemm_w4a16(const GemmArgs& args) {
  const int64_t strips = ceil_div(args.n, kTileColumns);
  const int64_t tiles = ceil_div(args.rows, kPanelRows) * strips;
  parallel_for(tiles, 2 * tile_cycles(args), [&](int64_t begin, int64_t end) {
    const Scratch<float> x(std::min(args.rows, kPanelRows) * args.k);
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t panel = tile / strips;
      if (tile == begin || tile % strips == 0) {
        const Bf16* source = static_cast<const Bf16*>(args.x.data) + panel * kPanelRows * args.k;
        const int64_t count = std::min(kPanelRows, args.rows - panel * kPanelRows) * args.k;
        for (int64_t i = 0; i < count; i += kWidth) store(x.at(i), load(source + i));
      }
      multiply_floats(args, x.at(), panel, tile % strips);
    }
  });
}

MINITE_SIMD_END
