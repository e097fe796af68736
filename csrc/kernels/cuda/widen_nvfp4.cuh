// Widens NVFP4 codes to BF16, from units of four codes in 16 bits.
#pragma once

#include "kernels/cuda/warp.cuh"

namespace minite::cuda {

// A code in BF16's fields is code * 2^-126, and a block scale times 2^126 would overflow. So
// widen_nvfp4() takes scales times 2^118, and comes out this much too small.
inline constexpr float kWidenedFactor = 256;

// An NVFP4 unit scatters its four codes so that few instructions move each into BF16's fields:
// magnitudes start at bits 6, 3, 0 and 9, and signs are bits 15, 12, 14 and 13.
__device__ __forceinline__ uint32_t place_code(uint32_t code, int i) {
  return (code & 7U) << (0x9036 >> (4 * i) & 15) | (code >> 3) << (0xDECF >> (4 * i) & 15);
}

__device__ __forceinline__ uint32_t take_code(uint32_t unit, int i) {
  return (unit >> (0x9036 >> (4 * i) & 15) & 7U) | (unit >> (0xDECF >> (4 * i) & 15) & 1U) << 3;
}

// Value i of each of two NVFP4 units, as a BF16 pair. One product makes two shifts at once.
__device__ __forceinline__ uint32_t widen_nvfp4(uint32_t units, int i, uint32_t scales) {
  const uint32_t moved = i == 0   ? units
                         : i == 1 ? units << 3
                         : i == 2 ? (units & 0x40074007U) * (2 + 64)
                                  : ((units >> 3) & 0x05C005C0U) * (1 + 32);
  return multiply_bf16(moved & 0x81C081C0U, scales);
}

}  // namespace minite::cuda
