// The last of decoding's three kernels: merges what the tasks left, in order. A warp takes a head.
#pragma once

#include "kernels/cuda/attention/decode_tasks.cuh"

namespace minite::cuda::decoding {

inline constexpr int kMergingWarps = 4;

// The loads of kAhead chunks are in flight together. Chunks past the last, and the first total, are
// made of -0: no other number leaves the bits of every sum as they are.
template <int kDim, int kAhead>
__global__ void __launch_bounds__(32 * kMergingWarps, kAhead > 8 ? 5 : 8)
    decode_merge_kernel(const __grid_constant__ Job job) {
  constexpr float4 kNothing{-0.0F, -0.0F, -0.0F, -0.0F};
  release_dependents();
  const int lane = threadIdx.x % 32;
  const int heads = job.args.input.shape.heads;
  const int row = blockIdx.y;
  const int head = blockIdx.x * kMergingWarps + __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (head >= heads) return;
  const int tiles = tiles_up_to(job.position(row));
  const int first = max(job.prefix_chunks(row, tiles) - 1, 0);
  const float2* softmaxes = job.scratch.softmax(row, head, first) + lane;
  const float4* sums = job.scratch.sums<kDim>(row, head, first) + lane % (kDim / 4);
  Bf16* out = job.args.out + (int64_t{row} * heads + head) * kDim + lane / 8 * 32 + lane % 8;
  wait_for_inputs();

  MergedSoftmax merged;
  float4 total = kNothing;
#pragma unroll 1
  for (int left = chunks_before(tiles) - first; left > 0; left -= kAhead) {
    const float2 own = lane < left ? __ldcg(softmaxes) : float2{kNoScore, 0};
    float4 fours[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fours[i] = i < left ? __ldcg(sums + i * kDim / 4) : kNothing;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const Blend blend =
          merged.absorb({__shfl_sync(kAllLanes, own.x, i), __shfl_sync(kAllLanes, own.y, i)});
      total = {blend(total.x, fours[i].x), blend(total.y, fours[i].y), blend(total.z, fours[i].z),
               blend(total.w, fours[i].w)};
    }
    softmaxes += kAhead;
    sums += kAhead * kDim / 4;
  }
  if (lane >= kDim / 4) return;
  const float four[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    out[8 * i].bits = tiles == 0 ? 0 : pack_bf16(four[i] * merged.normaliser(), 0.0F);
}

// Many rows have few chunks to merge, and need more blocks at once.
template <int kDim>
void launch_merge(const Job& job, Stream stream) {
  const dim3 grid(ceil_div(job.args.input.shape.heads, kMergingWarps), job.args.input.rows);
  const bool few = static_cast<int>(grid.x * grid.y) <= 2 * multiprocessors();
  launch("decode", few ? decode_merge_kernel<kDim, 16> : decode_merge_kernel<kDim, 6>,
         {.grid = grid, .block = 32 * kMergingWarps, .overlap = true, .leaves_room = true}, stream,
         job);
}

}  // namespace minite::cuda::decoding
