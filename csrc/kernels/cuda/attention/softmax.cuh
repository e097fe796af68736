// The arithmetic of attention that prefill and decoding share, so that they round alike.
//
// Four neighbouring lanes hold one query. Lane t has keys 8 * j + 2 * t and the next one.
#pragma once

#include "kernels/cuda/warp.cuh"

namespace minite::cuda {

inline constexpr int kTileKeys = 128;

// Registers hold the sums of this many dimensions. A wider head is taken in slices.
template <int kDim>
inline constexpr int kSliceDim = kDim < 128 ? kDim : 128;

// Short chunks spread a short context over the card; long ones keep merging rare.
inline constexpr int kShortChunkTiles = 2;
inline constexpr int kLongChunkTiles = 8;
inline constexpr int kShortChunks = 8;
inline constexpr int kShortTiles = kShortChunks * kShortChunkTiles;

// How many chunks start before this tile.
__host__ __device__ constexpr int chunks_before(int tile) {
  return tile <= kShortTiles ? ceil_div(tile, kShortChunkTiles)
                             : kShortChunks + ceil_div(tile - kShortTiles, kLongChunkTiles);
}

__device__ constexpr int first_tile_of(int chunk) {
  return chunk <= kShortChunks ? chunk * kShortChunkTiles
                               : kShortTiles + (chunk - kShortChunks) * kLongChunkTiles;
}

__device__ constexpr bool starts_chunk(int tile) {
  static_assert(kShortTiles % kLongChunkTiles == 0);
  return (tile & ((tile < kShortTiles ? kShortChunkTiles : kLongChunkTiles) - 1)) == 0;
}

// Turns q . k into a base-2 exponent.
template <int kDim>
inline constexpr float kScoreScale = kLog2E*(kDim == 64    ? 0.125F
                                             : kDim == 128 ? 0.0883883476F
                                                           : 0.0625F);

// The top before any key. It is finite so that a tile or chunk whose scores are all -inf gets
// weights of 0 and leaves the state as it was, as if it had been skipped.
inline constexpr float kNoScore = -1e30F;

__device__ __forceinline__ float max_over_quad(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// One query's softmax over the tiles of one chunk.
template <int kDim>
struct ChunkSoftmax {
  float top = kNoScore;
  float sum = 0;  // of this lane's keys

  // Takes a tile's largest q . k, and returns the factor by which earlier tiles fade.
  __device__ __forceinline__ float raise(float largest) {
    const float before = top;
    top = fmaxf(top, largest * kScoreScale<kDim>);
    return exp2_approx(before - top);
  }

  __device__ __forceinline__ float weight(float score) const {
    return exp2_approx(fmaf(score, kScoreScale<kDim>, -top));
  }

  // Each part is the sum, in key order, of this lane's weights among 32 keys.
  __device__ __forceinline__ void add(float fade, float4 parts) {
    sum = fmaf(sum, fade, (parts.x + parts.y) + (parts.z + parts.w));
  }

  // The top and the sum over all the chunk's keys. It starts the next chunk.
  __device__ __forceinline__ float2 close() {
    const float2 result{top, sum_lanes<4>(sum)};
    *this = {};
    return result;
  }
};

// Adds one chunk's weighted values to those of the chunks before it.
struct Blend {
  float earlier;
  float chunk;

  __device__ __forceinline__ float operator()(float total, float value) const {
    return fmaf(total, earlier, value * chunk);
  }
};

// One query's softmax over its chunks, merged in order.
struct MergedSoftmax {
  float top = kNoScore;
  float sum = 0;

  __device__ __forceinline__ Blend absorb(float2 chunk) {
    const float before = top;
    top = fmaxf(top, chunk.x);
    const Blend blend{exp2_approx(before - top), exp2_approx(chunk.x - top)};
    sum = blend(sum, chunk.y);
    return blend;
  }

  __device__ __forceinline__ float normaliser() const { return reciprocal_approx(sum); }
  __device__ __forceinline__ float log_sum_exp() const {
    return (top + __log2f(sum)) * (1 / kLog2E);
  }
};

// 32 dimensions of one query's output. Lane t brings dimensions 8 * j + 2 * t and the next one in
// value(2 * j) and value(2 * j + 1), and takes dimensions 8 * t to 8 * t + 7.
template <typename Value>
__device__ __forceinline__ uint4 gather_output(const MergedSoftmax& merged, Value value) {
  const float normaliser = merged.normaliser();
  const auto pair = [&](int j) {
    return pack_bf16(value(2 * j) * normaliser, value(2 * j + 1) * normaliser);
  };
  return transpose_quad({pair(0), pair(1), pair(2), pair(3)});
}

}  // namespace minite::cuda
