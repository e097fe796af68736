// Reductions over a warp or a block, and grids for kernels that loop over their work.
#pragma once

#include <algorithm>

#include "kernels/cuda/launch.cuh"

namespace minite::cuda {

inline constexpr int kWarpLanes = 32;

// Over each run of kLanes. Every lane gets the same bits, provided that `combine` is commutative.
template <int kLanes = kWarpLanes, typename T, typename Combine>
__device__ __forceinline__ T across_warp(T value, Combine combine) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// The same over a block of whole warps, in an order fixed by the block's size.
template <typename T, typename Combine>
__device__ __forceinline__ T across_block(T value, T identity, Combine combine) {
  __shared__ T of_warp[kWarpLanes];
  const unsigned lane = threadIdx.x % kWarpLanes;
  value = across_warp(value, combine);
  if (lane == 0) of_warp[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  value = lane < blockDim.x / kWarpLanes ? of_warp[lane] : identity;
  __syncthreads();  // the next call writes the same slots
  return across_warp(value, combine);
}

__device__ __forceinline__ float sum_across_block(float value) {
  return across_block(value, 0.0F, [](float a, float b) { return a + b; });
}

__device__ __forceinline__ float magnitude_across_block(float value) {
  return across_block(value, 0.0F, [](float a, float b) { return max_magnitude(a, b); });
}

// Raises *amax to the block's largest magnitude. Magnitudes order as their bits do, NaN last.
__device__ __forceinline__ void raise_amax(float* amax, float magnitude) {
  magnitude = magnitude_across_block(magnitude);
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<unsigned*>(amax), __float_as_uint(magnitude));
}

// The lanes of this thread's group, for aligned groups of a power of two lanes.
__device__ __forceinline__ unsigned group_mask(int lanes) {
  return (kAllLanes >> (kWarpLanes - lanes)) << (threadIdx.x % kWarpLanes & -lanes);
}

// As many blocks as the card runs at once, or `wanted` if that is fewer.
template <typename Kernel>
LaunchShape one_wave(Kernel kernel, int threads, int64_t wanted) {
  int resident = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, 0), "occupancy");
  const int64_t blocks = std::min<int64_t>(wanted, std::max(resident, 1) * multiprocessors());
  return {.grid = static_cast<unsigned>(blocks), .block = static_cast<unsigned>(threads)};
}

}  // namespace minite::cuda
