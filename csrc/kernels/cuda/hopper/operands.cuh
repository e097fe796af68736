// What the Hopper GEMMs and their kinds of weight share.
//
// Weights are the instruction's 64-row operand and tokens are its columns, so one instruction
// family serves 1 to 256 tokens a tile. A step covers 128 bytes of each token's row.
#pragma once

#include <cuda_fp16.h>

#include <algorithm>

#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/warp.cuh"

namespace minite::cuda {

inline constexpr int kWarpgroupFeatures = 64;
inline constexpr int kMaxSegments = 8;     // the largest portable cluster
inline constexpr int kLongestFp8Sum = 32;  // steps; the FP8 accumulator keeps about 14 bits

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

// Two sums of whole segments.
struct FloatPair {
  float2 pair;

  static __device__ __forceinline__ FloatPair of(float first, float second) {
    return {{first, second}};
  }
  __device__ __forceinline__ void add(FloatPair next) {
    pair = {pair.x + next.pair.x, pair.y + next.pair.y};
  }
  __device__ __forceinline__ float2 value() const { return pair; }
};

// The same for FP8 products. FP16 leaves registers for the widest tile, and rounds eight times
// finer than the output. The scale keeps 32,768 products of the largest operands finite.
struct HalfPair {
  static constexpr float kScale = 0x1p17F;
  __half2 pair;

  static __device__ __forceinline__ HalfPair of(float first, float second) {
    return {__floats2half2_rn(first * (1 / kScale), second * (1 / kScale))};
  }
  __device__ __forceinline__ void add(HalfPair next) { pair = __hadd2_rn(pair, next.pair); }
  __device__ __forceinline__ float2 value() const {
    return {__low2float(pair) * kScale, __high2float(pair) * kScale};
  }
};

struct NoTable {
  __device__ __forceinline__ void fill(int /*thread*/) {}
};

// 4-bit weights, stored as [expert][feature tile][step] tiles.
template <typename Tile, int kStepElements>
struct StoredTiles {
  static constexpr bool kPacked = true;
  static constexpr bool kScaled = true;  // each feature has a multiplier

  const Tile* tiles;
  int last_feature_tile;
  int steps;

  StoredTiles(const GemmArgs& args, int /*experts*/)
      : tiles(static_cast<const Tile*>(args.weight)),
        last_feature_tile(static_cast<int>((args.n - 1) / kWarpgroupFeatures)),
        steps(static_cast<int>(ceil_div(args.k, kStepElements))) {}

  // A tile past the last feature reads the last one; its results are never stored.
  __device__ __forceinline__ const Tile* find(int expert, int feature_tile, int step) const {
    const int64_t row = expert * (last_feature_tile + 1) + min(feature_tile, last_feature_tile);
    return tiles + row * steps + step;
  }

  // Fills `tile` and those after it with `count` steps.
  __device__ __forceinline__ void load(Tile& tile, int expert, int feature_tile, int step,
                                       Barrier& full, Reuse reuse, int count = 1) const {
    load_bytes(&tile, find(expert, feature_tile, step), count * sizeof(Tile), full, reuse);
  }

  __device__ __forceinline__ void prefetch(int expert, int feature_tile, int step,
                                           int count = 1) const {
    prefetch_bytes(find(expert, feature_tile, step), count * sizeof(Tile));
  }
};

template <typename Weights>
CUtensorMap token_map(const GemmArgs& args, int tile_rows) {
  return tile_map(args.x.data, Weights::kElementBytes, args.rows, Weights::operand_columns(args.k),
                  tile_rows);
}

// The one epilogue of every Hopper GEMM, before rounding to BF16.
template <typename Weights>
__device__ __forceinline__ float finish(float sum, float token_multiplier, float weight_multiplier,
                                        float bias) {
  return fmaf(sum, token_multiplier * (weight_multiplier * Weights::kSumFactor), bias);
}

}  // namespace minite::cuda
