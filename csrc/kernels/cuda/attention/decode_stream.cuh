// Whole chunks of a 4-bit cache, which one warp decodes by itself.
//
// Widening that cache takes most of the instructions that its bandwidth leaves time for. Here no
// warp waits for another, queries and weights stay in registers, and keys too are the rows of their
// products. The sums, and so the bits, are DecodeTile's.
#pragma once

#include <algorithm>

#include "kernels/cuda/attention/decode_tile.cuh"
#include "kernels/cuda/hopper/async.cuh"

namespace minite::cuda {

// The most tiles that each of four warps can take from `first` on, in whole chunks before `end`.
__device__ constexpr int stream_share(int first, int end) {
  const int long_chunks = first % kLongChunkTiles == 0 ? (end - first) / (4 * kLongChunkTiles) : 0;
  if (long_chunks > 0) return long_chunks * kLongChunkTiles;
  const int short_tiles = std::max(std::min(end, int{kShortTiles}) - first, 0);
  return short_tiles / (4 * kShortChunkTiles) * kShortChunkTiles;
}

// A warp's ring. Its turns are a tile's two pages of keys, then its two pages of values.
template <int kDim>
struct PageStream {
  using Page = Piece<KvFormat::kNvfp4, kDim>;
  static constexpr int kStages = 2;

  Page* ring;
  Barrier* full;
  const int32_t* table;  // from the warp's first page
  const Page* keys;      // of this head in page 0
  int kv_heads;
  int turns;

  const Page* source = nullptr;  // of one of 32 turns, in each lane

  __device__ __forceinline__ void look_up(int first) {
    const int turn = min(first + static_cast<int>(threadIdx.x % 32), turns - 1);
    source = keys + int64_t{table[turn / 4 * 2 + turn % 2]} * kv_heads * 2 + turn / 2 % 2;
  }

  __device__ __forceinline__ void load(int turn, int stage, int lane) const {
    if (turn >= turns || threadIdx.x % 32 != lane) return;
    full[stage].arrive_expecting(sizeof(Page));
    load_bytes(ring + stage, source, sizeof(Page), full[stage], Reuse::kNone);
  }

  __device__ __forceinline__ void start() {
    if (turns == 0) return;
    look_up(0);
#pragma unroll
    for (int turn = 0; turn < kStages; ++turn) load(turn, turn, turn);
  }

  __device__ __forceinline__ void begin_tile(int tile) {
    if (tile % 8 == 0) look_up(4 * tile + kStages);
  }

  // The fence keeps the next copy from overtaking a read whose result is not needed yet.
  template <typename Use>
  __device__ __forceinline__ void take(int tile, bool is_values, int half, Use use) const {
    full[half].wait(is_values);
    use(ring[half]);
    fence_async_copies();
    __syncwarp();
    const int turn = 4 * tile + 2 * is_values + half;
    load(turn + kStages, half, turn % 32);
  }
};

// Lane 4g + t has query t, and with kQueries = 2 query t + 4 too. Of those it has the keys and the
// dimensions g, g + 8, ...
template <int kDim, int kQueries>
struct StreamedChunk {
  using Tile = DecodeTile<KvFormat::kNvfp4, kDim>;
  using Page = typename Tile::Page;
  using Numbers = float[kQueries][kPageTokens / 8];  // one for each of a page's keys
  static constexpr int kParts = kDim / 32;

  uint4* wide;  // a page's block scales
  const int lane = threadIdx.x % 32;
  uint2 queries[kDim / 16];
  ChunkSoftmax<kDim> softmax[kQueries];  // sums are right where g is even
  float values[kDim / 16][4] = {};

  __device__ __forceinline__ StreamedChunk(const QueryOperands<kDim>& operands, uint4* wide)
      : wide(wide) {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const uint4 four = operands[i][lane / 8 * 4 + lane / 4 % 2 * 16 + lane % 4];
      queries[i] = {four.x, four.z};
    }
  }

  __device__ __forceinline__ void widen_scales(const Page& page) const {
    uint2 runs[kDim / 64];
#pragma unroll
    for (int i = 0; i < kDim / 64; ++i)
      runs[i] = reinterpret_cast<const uint2*>(page.scales)[32 * i + lane];
#pragma unroll
    for (int i = 0; i < kDim / 64; ++i) wide[32 * i + lane] = cuda::widen_scales(runs[i]);
    __syncwarp();
  }

  __device__ __forceinline__ void apply_outer(Numbers& numbers, const Page& page) const {
    const uint4 four =
        load_matrices<true>(reinterpret_cast<const uint4*>(page.outers) + lane / 8 * 2 + lane % 2);
    float outers[8];
    unpack_bf16(four, outers);
#pragma unroll
    for (int i = 0; i < 8 * kQueries; ++i) numbers[i / 8][i % 8] *= outers[i % 8];
  }

  __device__ __forceinline__ void score(Numbers& scores, const Page& page) const {
    widen_scales(page);
    float sums[4][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      const int half = i % 2;
      const int part = i / 2;
      uint32_t pairs[4][4];
      Tile::template widen<false>(pairs, page, wide + 8 * (half * kParts + part), half, part);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int key = j % 2 * 2;
        const int dim = j / 2 * 2;
        const uint2 query = queries[2 * part + j / 2];
        multiply_16x8(
            sums[2 * half + j % 2],
            {pairs[key][dim], pairs[key + 1][dim], pairs[key][dim + 1], pairs[key + 1][dim + 1]},
            query.x, query.y);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * kQueries; ++i)
      scores[i / 8][i % 8] = sums[i % 8 / 2][i % 2 * 2 + i / 8];
    apply_outer(scores, page);
  }

  // Turns a tile's scores into weights.
  __device__ __forceinline__ void weigh(Numbers (&numbers)[2]) {
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      float largest = -INFINITY;
#pragma unroll
      for (int i = 0; i < 16; ++i) largest = fmaxf(largest, numbers[i / 8][q][i % 8]);
#pragma unroll
      for (int step = 4; step < 32; step *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
      const float fade = softmax[q].raise(largest);
      float parts[4];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& weight = numbers[i / 8][q][i % 8];
        weight = softmax[q].weight(weight);
        const float next = __shfl_xor_sync(kAllLanes, weight, 4);
        parts[i / 4] = (i % 4 == 0 ? weight : parts[i / 4] + weight) + next;
      }
      softmax[q].add(fade, {parts[0], parts[1], parts[2], parts[3]});
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) values[i / 2][i % 2 * 2 + q] *= fade;
    }
  }

  __device__ __forceinline__ void accumulate(Numbers& weights, const Page& page) {
    widen_scales(page);
    apply_outer(weights, page);
    uint32_t right[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      right[i] = transpose_8x8(pack_bf16(weights[0][i], weights[kQueries - 1][i]));
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      const int half = i / kParts;
      const int part = i % kParts;
      uint32_t pairs[4][4];
      Tile::template widen<true>(pairs, page, wide + 8 * (2 * part + half), half, part);
      Tile::add_weighted(values + 2 * part, pairs, right + 4 * half);
    }
  }

  // The loops over a tile's two pages are faster rolled, so the numbers shift and keep fixed
  // indices.
  __device__ __forceinline__ void run_tile(const PageStream<kDim>& stream, int tile) {
    Numbers numbers[2] = {};
    const auto shift = [&] {
#pragma unroll
      for (int i = 0; i < 8 * kQueries; ++i) numbers[0][i / 8][i % 8] = numbers[1][i / 8][i % 8];
    };
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      shift();
      stream.take(tile, false, half, [&](const Page& page) { score(numbers[1], page); });
    }
    weigh(numbers);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      stream.take(tile, true, half, [&](const Page& page) { accumulate(numbers[0], page); });
      shift();
    }
  }

  // Calls save(query, softmax, sums) for each of this lane's queries.
  // sums[i] is dimension g + 8 * i, and `softmax` is right where g is even.
  template <typename Save>
  __device__ __forceinline__ void close(Save save) const {
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      float2 closed{softmax[q].top, softmax[q].sum};
      closed.y += __shfl_xor_sync(kAllLanes, closed.y, 8);
      closed.y += __shfl_xor_sync(kAllLanes, closed.y, 16);
      float sums[kDim / 8];
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) sums[i] = values[i / 2][i % 2 * 2 + q];
      save(lane % 4 + 4 * q, closed, sums);
    }
  }
};

}  // namespace minite::cuda
