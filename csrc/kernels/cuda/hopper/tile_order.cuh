// The order in which the persistent pairs of blocks of a tiled GEMM take their tiles.
#pragma once

#include "kernels/cuda/hopper/operands.cuh"

namespace minite::cuda {

inline constexpr int kPairFeatures = 4 * kWarpgroupFeatures;

struct OutputTile {
  int expert;
  int first_token;
  int tokens;
  int feature_tile;  // the first of this block's two
};

__device__ __forceinline__ int own_feature_tile(int feature_pair) {
  return feature_pair * 4 + static_cast<int>(blockIdx.x % 2) * 2;
}

// One weight. Tiles that run at one time form a near-square, so their operands stay in the L2
// cache.
template <int kTileTokens>
struct BandOrder {
  static constexpr int kTokens = kTileTokens;
  static constexpr bool kRagged = false;
  static constexpr int kBandTiles = 8;  // token tiles that go through the features together
  static constexpr int experts = 1;

  int token_tiles;
  int feature_pairs;
  int round = 0;

  explicit BandOrder(const GemmArgs& args)
      : token_tiles(static_cast<int>(ceil_div(args.rows, kTokens))),
        feature_pairs(static_cast<int>(ceil_div(args.n, kPairFeatures))) {}

  __host__ __device__ int most_tiles() const { return token_tiles * feature_pairs; }

  __device__ __forceinline__ bool next(OutputTile& tile) {
    const int index = (round++ * gridDim.x + blockIdx.x) / 2;
    if (index >= most_tiles()) return false;
    const int band = index / (kBandTiles * feature_pairs);
    const int within = index % (kBandTiles * feature_pairs);
    const int height = min(kBandTiles, token_tiles - band * kBandTiles);
    tile = {0, (band * kBandTiles + within % height) * kTokens, kTokens,
            own_feature_tile(within / height)};
    return true;
  }
};

// Expert after expert. Only the device knows how many tiles each has, so whole warps call next().
template <int kTileTokens>
struct ExpertOrder {
  static constexpr int kTokens = kTileTokens;
  static constexpr bool kRagged = true;

  const int32_t* offsets;
  int experts;
  int rows;
  int feature_pairs;
  int round = 0;
  int first_expert = 0;  // of the 32 that are searched together
  int tiles_before = 0;  // token tiles of the experts before them

  explicit ExpertOrder(const GroupedGemmArgs& args)
      : offsets(args.offsets),
        experts(args.num_experts),
        rows(static_cast<int>(args.gemm.rows)),
        feature_pairs(static_cast<int>(ceil_div(args.gemm.n, kPairFeatures))) {}

  int most_tiles() const { return std::min(rows, rows / kTokens + experts) * feature_pairs; }

  __device__ __forceinline__ bool next(OutputTile& tile) {
    const int index = (round++ * gridDim.x + blockIdx.x) / 2;
    const int lane = threadIdx.x % 32;
    __syncwarp();
    if (round == 1 && 32 * lane <= experts)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(offsets + 32 * lane));
#pragma unroll 1
    for (; first_expert < experts; first_expert += 32) {
      const int start = offsets[min(first_expert + lane, experts)];
      const int end = offsets[min(first_expert + lane + 1, experts)];
      const int own = ceil_div(end - start, kTokens);
      const int so_far = sum_up_to_lane(own);
      const int token_tile = index / feature_pairs - tiles_before;
      const int found = __popc(__ballot_sync(kAllLanes, so_far <= token_tile));
      if (found < 32) {
        const int first =
            __shfl_sync(kAllLanes, start + (token_tile - (so_far - own)) * kTokens, found);
        tile = {first_expert + found, first,
                min(kTokens, __shfl_sync(kAllLanes, end, found) - first),
                own_feature_tile(index % feature_pairs)};
        return true;
      }
      tiles_before += __shfl_sync(kAllLanes, so_far, 31);
    }
    return false;
  }
};

}  // namespace minite::cuda
