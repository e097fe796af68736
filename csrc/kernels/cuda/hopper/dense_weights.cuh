// Plain BF16 or E4M3 [n, k] weights, read by the tensor cores from shared memory.
#pragma once

#include <type_traits>

#include "kernels/cuda/hopper/operands.cuh"

namespace minite::cuda {

template <int kBytes>
struct PlainWeights {
  using Partial = std::conditional_t<kBytes == 1, HalfPair, FloatPair>;
  using Table = NoTable;

  static constexpr bool kPacked = false;
  static constexpr bool kScaled = kBytes == 1;
  static constexpr float kSumFactor = 1;
  static constexpr int kElementBytes = kBytes;
  static constexpr int kStepElements = kTileRowBytes / kBytes;
  static constexpr int kLongestSum = kBytes == 1 ? kLongestFp8Sum : 1 << 20;

  struct Tile {
    uint8_t bytes[kWarpgroupFeatures * kTileRowBytes];
  };

  CUtensorMap map;
  int n;
  int steps;

  PlainWeights(const GemmArgs& args, int experts)
      : map(tile_map(args.weight, kBytes, experts * args.n, args.k, kWarpgroupFeatures)),
        n(static_cast<int>(args.n)),
        steps(static_cast<int>(ceil_div(args.k, kStepElements))) {}

  static int64_t operand_columns(int64_t k) { return k; }

  // Plain weights come one step at a time.
  __device__ __forceinline__ void load(Tile& tile, int expert, int feature_tile, int step,
                                       Barrier& full, Reuse reuse, int /*count*/ = 1) const {
    load_tile(&tile, map, expert * n + feature_tile * kWarpgroupFeatures, step * kStepElements,
              full, reuse);
  }

  __device__ __forceinline__ void prefetch(int expert, int feature_tile, int step) const {
    prefetch_tile(map, expert * n + feature_tile * kWarpgroupFeatures, step * kStepElements);
  }

  template <int kTokens>
  static __device__ __forceinline__ void multiply(float (&sums)[kTokens / 2], const Tile& tile,
                                                  uint64_t b, bool add) {
    const uint64_t a = tile_descriptor(&tile);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBytes == 1) {
        Wgmma<kTokens>::e4m3_stored(sums, a + 2 * i, b + 2 * i, add || i > 0);
      } else {
        Wgmma<kTokens>::bf16(sums, a + 2 * i, b + 2 * i, add || i > 0);
      }
    }
    wgmma_commit();
  }
};

using DenseWeights = PlainWeights<2>;
using E4M3Weights = PlainWeights<1>;

}  // namespace minite::cuda
