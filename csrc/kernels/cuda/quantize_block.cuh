// Quantises a block of activations straight to what the tensor cores multiply: code * block scale.
// The values are those of format/nvfp4.h; the 4-bit codes themselves are never formed.
#pragma once

#include <cuda_fp8.h>

#include "format/fp8.h"
#include "kernels/cuda/block16.cuh"

namespace minite::cuda {

// The `fp8_exact` scales and their reciprocals, kept in shared memory.
struct ExactScales {
  float2 entries[kFp8ExactScales];

  // The block must pass a barrier before it calls round().
  __device__ __forceinline__ void fill() {
    for (unsigned i = threadIdx.x; i < kFp8ExactScales; i += blockDim.x) {
      const float scale = decode_e4m3(fp8_exact_scale(static_cast<int>(i)));
      entries[i] = {scale, 1.0F / scale};
    }
  }

  // The magnitudes of code * block scale.
  __device__ __forceinline__ Block16 round(const Block16& block, OuterScale outer) const {
    const int first = fp8_exact_first_candidate(__uint_as_float(block.magnitude_bits()) *
                                                (outer.encode * (1.0F / kE2M1Max)));
    float magnitudes[kBlockSize];
#pragma unroll
    for (int i = 0; i < kBlockSize; ++i) magnitudes[i] = fabsf(block[i]) * outer.encode;
    float least = 0;
    float scale = 0;
    Block16 best;
#pragma unroll
    for (int candidate = 0; candidate < 3; ++candidate) {
      const float2 entry = entries[first + candidate];
      float codes[kBlockSize];
      float runs[4] = {};
#pragma unroll
      for (int i = 0; i < kBlockSize; ++i) {
        const float scaled = magnitudes[i] * entry.y;
        codes[i] = round_e2m1_magnitude(scaled);
        const float miss = scaled - codes[i];
        runs[i / 4] = fmaf(miss, miss, runs[i / 4]);
      }
      const float error = ((runs[0] + runs[1]) + (runs[2] + runs[3])) * (entry.x * entry.x);
      if (candidate > 0 && !(error < least)) continue;
      least = error;
      scale = entry.x;
#pragma unroll
      for (int i = 0; i < kBlockSize / 2; ++i)
        best.pairs[i] = pack_exact(codes[2 * i], codes[2 * i + 1]);
    }
#pragma unroll
    for (uint32_t& pair : best.pairs) pair = multiply_bf16(pair, pack_exact(scale, scale));
    return best;
  }
};

// The magnitudes of code * block scale under any rule. Out of line, to spare the usual path's
// registers.
static __device__ __noinline__ Block16 round_by_rule(Rule rule, Block16 block, OuterScale outer) {
  float values[kBlockSize];
  block.widen(values);
  const uint8_t scale = choose_block_scale(rule, values, outer);
  const BlockEncoder scaled(rule, scale, outer);
  return Block16::round(
      [&](int i) { return round_e2m1_magnitude(fabsf(scaled(values[i]))) * decode_e4m3(scale); });
}

// Rounds value(0) to value(15) to E4M3.
template <typename Value>
__device__ __forceinline__ uint4 round_to_e4m3(Value value) {
  const auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({value(i), value(i + 1)}, __NV_SATFINITE, __NV_E4M3);
  };
  const auto word = [&](int i) { return __byte_perm(pair(4 * i), pair(4 * i + 2), 0x5410); };
  return {word(0), word(1), word(2), word(3)};
}

__device__ __forceinline__ Block16 widen_e4m3(uint4 bytes) {
  const uint32_t words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
  return Block16::round(
      [&](int i) { return decode_e4m3(static_cast<uint8_t>(words[i / 4] >> (8 * (i % 4)))); });
}

__device__ __forceinline__ Block16 with_signs(Block16 magnitudes, const Block16& signs) {
#pragma unroll
  for (int i = 0; i < kBlockSize / 2; ++i) magnitudes.pairs[i] |= signs.pairs[i] & 0x80008000U;
  return magnitudes;
}

}  // namespace minite::cuda
