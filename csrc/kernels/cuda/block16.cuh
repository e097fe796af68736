// Sixteen BF16 values in one thread's registers: the block of the NVFP4 format.
#pragma once

#include "kernels/cuda/warp.cuh"

namespace minite::cuda {

struct Block16 {
  uint32_t pairs[kBlockSize / 2];

  static __device__ __forceinline__ Block16 load(const Bf16* from) {
    const uint4 low = reinterpret_cast<const uint4*>(from)[0];
    const uint4 high = reinterpret_cast<const uint4*>(from)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  // The rounded results of value(0) to value(15).
  template <typename Value>
  static __device__ __forceinline__ Block16 round(Value value) {
    Block16 block;
#pragma unroll
    for (int i = 0; i < kBlockSize / 2; ++i)
      block.pairs[i] = pack_bf16(value(2 * i), value(2 * i + 1));
    return block;
  }

  // Replaces each pair by with(pair, the other's pair).
  template <typename With>
  __device__ __forceinline__ void combine(const Block16& other, With with) {
#pragma unroll
    for (int i = 0; i < kBlockSize / 2; ++i) pairs[i] = with(pairs[i], other.pairs[i]);
  }

  __device__ __forceinline__ uint4 half(int i) const {
    return {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
  }

  __device__ __forceinline__ void store(Bf16* to) const {
    reinterpret_cast<uint4*>(to)[0] = half(0);
    reinterpret_cast<uint4*>(to)[1] = half(1);
  }

  __device__ __forceinline__ float operator[](int i) const {
    return i % 2 == 0 ? low_bf16(pairs[i / 2]) : high_bf16(pairs[i / 2]);
  }

  __device__ __forceinline__ void widen(float (&values)[kBlockSize]) const {
    unpack_bf16(half(0), values);
    unpack_bf16(half(1), values + 8);
  }

  __device__ __forceinline__ uint32_t magnitude_bits() const {
#if __CUDA_ARCH__ >= 860
    const auto larger = [](uint32_t a, uint32_t b) {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
      return a;
    };
    const uint32_t pair = larger(larger(larger(pairs[0], pairs[1]), larger(pairs[2], pairs[3])),
                                 larger(larger(pairs[4], pairs[5]), larger(pairs[6], pairs[7])));
    return larger(pair, pair << 16) & 0x7FFF0000U;
#else
    return max(cuda::magnitude_bits(half(0)), cuda::magnitude_bits(half(1)));
#endif
  }

  __device__ __forceinline__ float sum_of_squares() const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kBlockSize; ++i) sums[i % 2] = fmaf((*this)[i], (*this)[i], sums[i % 2]);
    return sums[0] + sums[1];
  }
};

}  // namespace minite::cuda
