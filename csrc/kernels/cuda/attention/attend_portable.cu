// Causal attention for whole sequences, on the instructions that every card from sm_80 has.
//
// A block takes one head of 64 queries, placed by absolute position like the keys, so only its last
// tile needs a mask. Values load while the keys are multiplied, and the next keys while the values
// are.
//
// With kWindow, it starts at the first tile that its first query sees. A head of two slices has a
// block for each slice of the output. Both compute all scores, from one slice of the keys at a
// time, which keeps to the registers of size 128 and to the shared memory of any card.
#include <cuda_pipeline_primitives.h>

#include "kernels/cuda/attention/entries.h"
#include "kernels/cuda/attention/query_pair.cuh"
#include "kernels/cuda/mma.cuh"

namespace minite::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kQueries = 64;

// One head of some rows, or a slice of it, in shared memory.
template <int kRows, int kDim, int kWidth = kDim>
struct HeadRows {
  static constexpr int kOctets = kWidth / 8;
  uint4 octets[kRows][kOctets];

  // The exchange of places keeps the same octet of eight rows in different banks.
  __device__ __forceinline__ uint4* at(int row, int octet) { return &octets[row][octet ^ row % 8]; }

  // Starts loading from row `top` of a [rows, heads, kDim] matrix, with zeros outside [first, end).
  // `matrix` points at the slice's first column.
  __device__ __forceinline__ void fill(const Bf16* matrix, int heads, int head, int top, int first,
                                       int end) {
    const int octet = threadIdx.x % kOctets;
#pragma unroll 4
    for (int row = threadIdx.x / kOctets; row < kRows; row += kThreads / kOctets) {
      const bool inside = top + row >= first && top + row < end;
      const int64_t from = inside ? top + row : first;
      copy_async(at(row, octet), matrix + (from * heads + head) * kDim + 8 * octet, inside);
    }
    __pipeline_commit();
  }
};

template <int kDim>
struct Tiles {
  static constexpr int kSlice = kSliceDim<kDim>;
  using Slice = HeadRows<kTileKeys, kDim, kSlice>;

  HeadRows<kQueries, kDim> queries;
  Slice slices[2];  // one is multiplied while the other loads

  // Adds the products of the dimensions from `column` on.
  __device__ __forceinline__ void score(float (&scores)[64], Slice& keys, int column) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < kSlice / 16; ++step) {
      const uint4 a = load_matrices<false>(
          queries.at(threadIdx.x / 32 * 16 + lane % 16, column / 8 + 2 * step + lane / 16));
#pragma unroll
      for (int i = 0; i < kTileKeys / 16; ++i) {
        const uint4 b = load_matrices<false>(
            keys.at(16 * i + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
        multiply_16x8(scores + 8 * i, a, b.x, b.y);
        multiply_16x8(scores + 8 * i + 4, a, b.z, b.w);
      }
    }
  }

  static __device__ __forceinline__ void accumulate(float (&sums)[kSlice / 2], Slice& values,
                                                    const uint32_t (&weights)[32]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      const uint32_t* four = weights + 4 * step;
      const uint4 a{four[0], four[1], four[2], four[3]};
#pragma unroll
      for (int i = 0; i < kSlice / 16; ++i) {
        const uint4 b = load_matrices<true>(values.at(16 * step + lane % 16, 2 * i + lane / 16));
        multiply_16x8(sums + 8 * i, a, b.x, b.y);
        multiply_16x8(sums + 8 * i + 4, a, b.z, b.w);
      }
    }
  }
};

// After it, what was being loaded has landed, and all have finished with the other tile.
__device__ __forceinline__ void await_tile() {
  __pipeline_wait_prior(0);
  __syncthreads();
}

// Blocks go by sequence, then by run of queries with the longest first, then by head.
template <int kDim, bool kWindow>
__global__ void __launch_bounds__(kThreads) attend_kernel(AttendArgs args, unsigned runs) {
  extern __shared__ uint4 attend_memory[];
  auto& tiles = *reinterpret_cast<Tiles<kDim>*>(attend_memory);
  const AttentionShape shape = args.shape;
  const int head = blockIdx.x % shape.heads;
  const int kv_head = head / (shape.heads / shape.kv_heads);
  const int sequence = blockIdx.x / shape.heads / runs;
  const int rank = blockIdx.x / shape.heads % runs;
  const int first_row = args.q_offsets[sequence];
  const int end_row = args.q_offsets[sequence + 1];
  const int first_key = args.k_offsets[sequence];
  const int end_key = args.k_offsets[sequence + 1];
  const int position = (ceil_div(end_key - first_key, kQueries) - 1 - rank) * kQueries;
  const int top = end_row - (end_key - first_key) + position;
  if (end_row == first_row || top + kQueries <= first_row) return;

  const auto fill = [&](auto& rows, const Bf16* matrix, int tile) {
    rows.fill(matrix, shape.kv_heads, kv_head, first_key + tile * kTileKeys, first_key, end_key);
  };
  constexpr int kSlice = kSliceDim<kDim>;
  const int column = kDim > kSlice ? blockIdx.y * kSlice : 0;
  const int first_tile = kWindow ? first_visible(shape.window, position) / kTileKeys : 0;
  auto* keys = tiles.slices;
  auto* values = tiles.slices + 1;
  tiles.queries.fill(args.q, shape.heads, head, top, first_row, end_row);
  fill(*keys, args.k, first_tile);

  QueryPair<kDim> pair{};
  const int last_tile = position / kTileKeys;
#pragma unroll 1
  for (int tile = first_tile; tile <= last_tile; ++tile) {
    await_tile();
    float scores[64] = {};
    if constexpr (kDim > kSlice) {
      auto* const spare = values;
      fill(*spare, args.k + kSlice, tile);
      tiles.score(scores, *keys, 0);
      await_tile();
      values = keys;
      keys = spare;
    }
    fill(*values, args.v + column, tile);
    tiles.score(scores, *keys, kDim - kSlice);
    if (kWindow && first_visible(shape.window, position + kQueries - 1) > tile * kTileKeys) {
      mask_earlier_keys(scores, position + first_query() + 1 - shape.window - tile * kTileKeys);
    }
    if (tile == last_tile) mask_later_keys(scores, position % kTileKeys + first_query());
    uint32_t weights[32];
    pair.weigh(scores, weights);

    await_tile();
    if (tile < last_tile) fill(*keys, args.k, tile + 1);
    tiles.accumulate(pair.values, *values, weights);
    if (tile == last_tile || starts_chunk(tile + 1)) {
      pair.merge_chunk();
#pragma unroll
      for (float& value : pair.values) value = 0;
    }
  }
  pair.store(args, head, top + first_query(), first_row, end_row, column);
}

template <int kDim, bool kWindow = false>
void attend_with(const AttendArgs& args, Stream stream) {
  static_assert(sizeof(Tiles<kDim>) <= kPortableSharedBytes);
  // A sequence's first query may lie anywhere in a run.
  const auto runs = static_cast<unsigned>(ceil_div(args.max_queries - 1, kQueries) + 1);
  launch("attend", attend_kernel<kDim, kWindow>,
         {.grid = dim3(args.sequences * runs * args.shape.heads, kDim / kSliceDim<kDim>),
          .block = kThreads,
          .shared_bytes = sizeof(Tiles<kDim>)},
         stream, args, runs);
}

}  // namespace

void attend_portable(const AttendArgs& args, Stream stream) {
  if (args.q_rows == 0) return;
  (args.shape.head_dim == 64 ? attend_with<64> : attend_with<128>)(args, stream);
}

void attend_windowed(const AttendArgs& args, Stream stream) {
  if (args.q_rows == 0) return;
  if (args.shape.head_dim == 256) return attend_with<256, true>(args, stream);
  (args.shape.head_dim == 64 ? attend_with<64, true> : attend_with<128, true>)(args, stream);
}

}  // namespace minite::cuda
