// The order in which the persistent pairs of blocks of a tiled GEMM take their tiles.
#pragma once

#include "kernels/cuda/hopper/operands.cuh"

namespace minite::cuda {

struct OutputTile {
  int expert;
  int first_token;
  int tokens;
  int feature_tile;  // that of this block's first warpgroup
};

// The 64-feature tiles of a pair of blocks, one for each multiplying warpgroup. If their number is
// odd, the last warpgroups of both blocks share the last one, and each takes half of its tokens.
template <int kPairTiles>
struct PairFeatures {
  static constexpr int kFeatures = kPairTiles * kWarpgroupFeatures;
  static constexpr int kWarpgroups = (kPairTiles + 1) / 2;
  static constexpr bool kShares = kPairTiles % 2 == 1;

  static __device__ __forceinline__ int first_tile(int feature_pair) {
    return feature_pair * kPairTiles + static_cast<int>(blockIdx.x % 2) * (kPairTiles / 2);
  }

  static __device__ __forceinline__ int feature_tile(const OutputTile& tile, int warpgroup) {
    const bool skips_peer = kShares && warpgroup == kWarpgroups - 1 && blockIdx.x % 2 == 0;
    return tile.feature_tile + warpgroup + (skips_peer ? kPairTiles / 2 : 0);
  }
};

// What becomes of a last round of tiles that would leave half of the card idle.
enum class LastRound : uint8_t { kWhole, kHalved };

// One weight. Tiles that run at one time form a near-square, so their operands stay in the L2
// cache.
template <int kTileTokens, LastRound kLastRound = LastRound::kWhole, int kPairTiles = 4>
struct BandOrder : PairFeatures<kPairTiles> {
  using Pair = PairFeatures<kPairTiles>;
  static constexpr int kTokens = kTileTokens;
  static constexpr bool kRagged = false;
  static constexpr bool kHalves = kLastRound == LastRound::kHalved;
  static constexpr int kNarrowTokens = kHalves ? kTokens / 2 : kTokens;
  static constexpr int kBandTiles = 8;  // token tiles that go through the features together
  static constexpr int experts = 1;

  int token_tiles;
  int feature_pairs;
  int whole_tiles;  // each tile after these is dealt out as two narrow ones
  int round = 0;

  explicit BandOrder(const GemmArgs& args)
      : token_tiles(static_cast<int>(ceil_div(args.rows, kTokens))),
        feature_pairs(static_cast<int>(ceil_div(args.n, Pair::kFeatures))),
        whole_tiles(token_tiles * feature_pairs) {
    if constexpr (kHalves) {
      const int pairs = multiprocessors() / 2;
      if (2 * (whole_tiles % pairs) <= pairs) whole_tiles -= whole_tiles % pairs;
    }
  }

  __host__ __device__ int most_tiles() const {
    return kHalves ? 2 * token_tiles * feature_pairs - whole_tiles : whole_tiles;
  }

  __device__ __forceinline__ int next_turn() const { return (round * gridDim.x + blockIdx.x) / 2; }
  __device__ __forceinline__ bool done() const { return next_turn() >= most_tiles(); }

  __device__ __forceinline__ bool next(OutputTile& tile) {
    if (done()) return false;
    const int turn = next_turn();
    ++round;
    const int half = kHalves ? max(turn - whole_tiles, 0) : 0;
    const int index = turn - half + half / 2;
    const int band = index / (kBandTiles * feature_pairs);
    const int within = index % (kBandTiles * feature_pairs);
    const int height = min(kBandTiles, token_tiles - band * kBandTiles);
    tile = {0, (band * kBandTiles + within % height) * kTokens + half % 2 * kNarrowTokens,
            turn < whole_tiles ? kTokens : kNarrowTokens, Pair::first_tile(within / height)};
    return true;
  }
};

// Expert after expert. Only the device knows how many tiles each has, so whole warps call next().
template <int kTileTokens>
struct ExpertOrder : PairFeatures<4> {
  static constexpr int kTokens = kTileTokens;
  static constexpr bool kRagged = true;
  static constexpr bool kHalves = false;
  // An expert's short last tile multiplies only these.
  static constexpr int kNarrowTokens = kTokens <= 32 ? 16 : 64;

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
        feature_pairs(static_cast<int>(ceil_div(args.gemm.n, kFeatures))) {}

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
                first_tile(index % feature_pairs)};
        return true;
      }
      tiles_before += __shfl_sync(kAllLanes, so_far, 31);
    }
    return false;
  }
};

}  // namespace minite::cuda
