// What the two prefill kernels share: a thread's softmax and sums, in tensor-core fragments.
#pragma once

#include "kernels/attention_kernels.h"
#include "kernels/cuda/attention/softmax.cuh"

namespace minite::cuda {

// The first of this thread's two queries, among those of its block.
__device__ __forceinline__ int first_query() {
  return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
}

// `position` is that of the thread's first query, among the tile's keys.
__device__ __forceinline__ void mask_later_keys(float (&scores)[64], int position) {
  const int last = position - 2 * static_cast<int>(threadIdx.x % 4);
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > last) scores[i] = -INFINITY;
  }
}

// The keys before a window. `first` is the first that the thread's first query sees, among the
// tile's. It is negative while the window is not full.
__device__ __forceinline__ void mask_earlier_keys(float (&scores)[64], int first) {
  const int least = first - 2 * static_cast<int>(threadIdx.x % 4);
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 < least) scores[i] = -INFINITY;
  }
}

// A thread holds two queries, eight apart, and one slice of their outputs. Element i of a fragment
// belongs to query i / 2 % 2.
template <int kDim>
struct QueryPair {
  static constexpr int kSlice = kSliceDim<kDim>;

  ChunkSoftmax<kDim> chunk[2];
  MergedSoftmax merged[2];
  float values[kSlice / 2];
  float totals[kSlice / 2];

  __device__ __forceinline__ void merge_chunk() {
    const Blend blends[2] = {merged[0].absorb(chunk[0].close()),
                             merged[1].absorb(chunk[1].close())};
#pragma unroll
    for (int i = 0; i < kSlice / 2; ++i) totals[i] = blends[i / 2 % 2](totals[i], values[i]);
  }

  __device__ __forceinline__ void weigh(float (&scores)[64], uint32_t (&weights)[32]) {
    float largest[2][2];
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      float& mine = largest[i / 2 % 2][i % 2];
      mine = i < 4 ? scores[i] : fmaxf(mine, scores[i]);
    }
    float fades[2];
#pragma unroll
    for (int q = 0; q < 2; ++q)
      fades[q] = chunk[q].raise(max_over_quad(fmaxf(largest[q][0], largest[q][1])));
    float parts[2][4];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float first = chunk[i % 2].weight(scores[2 * i]);
      const float second = chunk[i % 2].weight(scores[2 * i + 1]);
      float& part = parts[i % 2][i / 8];
      part = (i % 8 < 2 ? first : part + first) + second;
      weights[i] = pack_bf16(first, second);
    }
#pragma unroll
    for (int q = 0; q < 2; ++q)
      chunk[q].add(fades[q], {parts[q][0], parts[q][1], parts[q][2], parts[q][3]});
#pragma unroll
    for (int i = 0; i < kSlice / 2; ++i) values[i] *= fades[i / 2 % 2];
  }

  // `top` is the first query's row. Rows outside [first_row, end_row) are dropped. The slice starts
  // at `column`.
  __device__ __forceinline__ void store(const AttendArgs& args, int head, int top, int first_row,
                                        int end_row, int column = 0) const {
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const int64_t row = top + 8 * q;
      const bool inside = row >= first_row && row < end_row;
      auto* out =
          reinterpret_cast<uint4*>(args.out + (row * args.shape.heads + head) * kDim + column);
#pragma unroll
      for (int part = 0; part < kSlice / 32; ++part) {
        const uint4 eight = gather_output(
            merged[q], [&](int i) { return totals[16 * part + i / 2 * 4 + 2 * q + i % 2]; });
        if (inside) out[4 * part + threadIdx.x % 4] = eight;
      }
      if (inside && column == 0 && args.log_sum_exp != nullptr && threadIdx.x % 4 == 0) {
        args.log_sum_exp[head * args.q_rows + row] = merged[q].log_sum_exp();
      }
    }
  }
};

}  // namespace minite::cuda
