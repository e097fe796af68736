// The two kinds of weight that the Hopper GEMMs multiply, and the inner loop of each.
//
// Weights are the instruction's 64-row operand and tokens are its columns, so one instruction
// family serves 1 to 256 tokens a tile. A step covers 128 bytes of each token's row.
#pragma once

#include <cuda_fp16.h>

#include <algorithm>

#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/tune.h"
#include "kernels/cuda/warp.cuh"

namespace minite::cuda {

inline constexpr int kWarpgroupFeatures = 64;
inline constexpr int kMaxSegments = 8;  // the largest portable cluster

// How K is cut. Each segment is summed from zero, and segments are added in order, whether one
// block walks them or a cluster shares them. The cut follows the weight's shape alone: if it
// followed the number of tokens, sampler and learner would round differently.
struct Segments {
  int steps;
  int count;

  template <typename Weights>
  Segments(int64_t n, const Weights& weights) : steps(weights.steps) {
    // A narrow weight is cut until about a hundred blocks share it, a block to a multiprocessor.
    const int for_blocks = std::min<int>(100 / ceil_div(n, 2 * kWarpgroupFeatures), steps / 4);
    count =
        std::clamp(std::max(for_blocks, ceil_div(steps, Weights::kLongestSum)), 1, kMaxSegments);
  }

  __device__ __forceinline__ int start(int segment) const { return segment * steps / count; }
};

// `fp8_exact` weights stay 4-bit in memory, and widen to E4M3 in registers by table look-up.
struct PackedWeights {
  static constexpr int kElementBytes = 1;
  static constexpr int kStepElements = kTileRowBytes;
  static constexpr int kLongestSum = 32;  // steps; the FP8 accumulator keeps about 14 bits

  // Two sums of whole segments. FP16 leaves registers for the widest tile, and rounds eight times
  // finer than the output. The scale keeps 32,768 products of the largest operands finite.
  struct Partial {
    static constexpr float kScale = 0x1p17F;
    __half2 pair;

    static __device__ __forceinline__ Partial of(float first, float second) {
      return {__floats2half2_rn(first * (1 / kScale), second * (1 / kScale))};
    }
    __device__ __forceinline__ void add(Partial next) { pair = __hadd2_rn(pair, next.pair); }
    __device__ __forceinline__ float2 value() const {
      return {__low2float(pair) * kScale, __high2float(pair) * kScale};
    }
  };

  // 64 features by one step, in the order that a warpgroup's threads want them. In each half of the
  // step a thread has one whole 16-block of two features, so one look-up serves 16 codes; the
  // activations' columns are permuted to match.
  struct Tile {
    uint4 codes[2][kWarpgroupThreads];     // x, y: feature lane / 4; z, w: eight features on
    uint8_t scales[kWarpgroupThreads][4];  // halved E4M3 bytes (all allowed ones are even)
  };

  // For each halved scale, the E4M3 bytes of its products with the eight E2M1 magnitudes.
  struct Table {
    uint2 rows[64];

    __device__ __forceinline__ uint2 find(uint32_t scales, int byte) const {
      const uint32_t address =
          __dp4a(scales, uint32_t{sizeof(uint2)} << (8 * byte), shared_address(rows));
      return *static_cast<const uint2*>(__cvta_shared_to_generic(address));
    }

    __device__ __forceinline__ void fill(int thread) {
      if (thread >= 64) return;
      const float scale = decode_e4m3(static_cast<uint8_t>(2 * thread));
      uint32_t words[2] = {};
#pragma unroll
      for (uint8_t code = 1; code < 8; ++code) {
        words[code / 4] |= uint32_t{encode_e4m3(decode_e2m1(code) * scale)} << (8 * (code % 4));
      }
      rows[thread] = {words[0], words[1]};
    }
  };

  const Tile* tiles;  // [expert][feature tile][step]
  int last_feature_tile;
  int steps;

  PackedWeights(const GemmArgs& args, int /*experts*/)
      : tiles(static_cast<const Tile*>(args.weight)),
        last_feature_tile(static_cast<int>((args.n - 1) / kWarpgroupFeatures)),
        steps(static_cast<int>(ceil_div(args.k, kStepElements))) {}

  static int64_t operand_columns(int64_t k) { return ceil_div(k, 64) * 64; }

  // A tile past the last feature reads the last one; its results are never stored.
  __device__ __forceinline__ void load(Tile& tile, int expert, int feature_tile, int step,
                                       Barrier& full, Reuse reuse) const {
    const int64_t row = expert * (last_feature_tile + 1) + min(feature_tile, last_feature_tile);
    load_bytes(&tile, tiles + row * steps + step, sizeof(Tile), full, reuse);
  }

  // A word holds eight magnitudes in its nibbles. The spare bits hold the signs, placed where the
  // first four results want them and four bits below where the last four do.
  static __device__ __forceinline__ void widen(uint32_t word, uint2 row, uint32_t& first,
                                               uint32_t& second) {
    const auto look_up = [&](uint32_t selectors) {
      uint32_t bytes = 0;
      asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(row.x), "r"(row.y), "r"(selectors));
      return bytes;
    };
    const uint32_t magnitudes = word & 0x77777777U;
    first = look_up(magnitudes) | (word & 0x80808080U);
    // A dot product stands in for the shift by 16, as the logic unit is the busy one.
    second = look_up(__dp2a_lo(magnitudes, 0x0100U, 0U)) | ((word << 4) & 0x80808080U);
  }

  // Starts one step and calls `previous_done` once the step before it no longer reads its stage.
  // Each half widens while the other half multiplies.
  template <int kTokens, typename Done>
  static __device__ __forceinline__ void multiply(float (&sums)[kTokens / 2], const Tile& tile,
                                                  const Table& table, const void* tokens, bool add,
                                                  Done previous_done) {
    const int thread = threadIdx.x % kWarpgroupThreads;
    const uint32_t scales = *reinterpret_cast<const uint32_t*>(tile.scales[thread]);
    const uint64_t b = tile_descriptor(tokens);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 codes = tile.codes[half][thread];
      const uint2 upper = table.find(scales, 2 * half);
      const uint2 lower = table.find(scales, 2 * half + 1);
      wgmma_wait<1>();
      if (half == 1) previous_done();
      uint32_t a[8];
      widen(codes.x, upper, a[0], a[2]);
      widen(codes.z, lower, a[1], a[3]);
      widen(codes.y, upper, a[4], a[6]);
      widen(codes.w, lower, a[5], a[7]);
      pin(a);
      wgmma_begin();
      Wgmma<kTokens>::e4m3(sums, a, b + 4 * half, add || half > 0);
      Wgmma<kTokens>::e4m3(sums, a + 4, b + 4 * half + 2, true);
      wgmma_commit();
    }
  }
};

// Plain BF16 [n, k] weights, read by the tensor cores from shared memory.
struct DenseWeights {
  static constexpr int kElementBytes = 2;
  static constexpr int kStepElements = kTileRowBytes / 2;
  static constexpr int kLongestSum = 1 << 20;

  struct Partial {
    float2 pair;

    static __device__ __forceinline__ Partial of(float first, float second) {
      return {{first, second}};
    }
    __device__ __forceinline__ void add(Partial next) {
      pair = {pair.x + next.pair.x, pair.y + next.pair.y};
    }
    __device__ __forceinline__ float2 value() const { return pair; }
  };

  struct Tile {
    uint8_t bytes[kWarpgroupFeatures * kTileRowBytes];
  };

  struct Table {
    __device__ __forceinline__ void fill(int /*thread*/) {}
  };

  CUtensorMap map;
  int n;
  int steps;

  DenseWeights(const GemmArgs& args, int experts)
      : map(tile_map(args.weight, 2, experts * args.n, args.k, kWarpgroupFeatures)),
        n(static_cast<int>(args.n)),
        steps(static_cast<int>(ceil_div(args.k, kStepElements))) {}

  static int64_t operand_columns(int64_t k) { return k; }

  __device__ __forceinline__ void load(Tile& tile, int expert, int feature_tile, int step,
                                       Barrier& full, Reuse reuse) const {
    load_tile(&tile, map, expert * n + feature_tile * kWarpgroupFeatures, step * kStepElements,
              full, reuse);
  }

  template <int kTokens, typename Done>
  static __device__ __forceinline__ void multiply(float (&sums)[kTokens / 2], const Tile& tile,
                                                  const Table& /*table*/, const void* tokens,
                                                  bool add, Done previous_done) {
    const uint64_t a = tile_descriptor(&tile);
    const uint64_t b = tile_descriptor(tokens);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 4; ++i) Wgmma<kTokens>::bf16(sums, a + 2 * i, b + 2 * i, add || i > 0);
    wgmma_commit();
    wgmma_wait<1>();
    previous_done();
  }
};

template <typename Weights>
CUtensorMap token_map(const GemmArgs& args, int tile_rows) {
  return tile_map(args.x.data, Weights::kElementBytes, args.rows, Weights::operand_columns(args.k),
                  tile_rows);
}

// The one epilogue of every Hopper GEMM, before rounding to BF16.
__device__ __forceinline__ float finish(float sum, float token_multiplier, float weight_multiplier,
                                        float bias) {
  return fmaf(sum, token_multiplier * weight_multiplier, bias);
}

}  // namespace minite::cuda
