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

  // Rounds four magnitudes under one scale, and returns their squared error.
  static __device__ __forceinline__ float round_run(const float* magnitudes, float reciprocal,
                                                    float* codes) {
    float error = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scaled = magnitudes[i] * reciprocal;
      codes[i] = round_e2m1_magnitude(scaled);
      error = fmaf(scaled - codes[i], scaled - codes[i], error);
    }
    return error;
  }

  // Turns BF16 pairs into the magnitudes of code * block scale. They are a whole block, or a
  // quarter of the one that four neighbouring lanes hold. `largest` is the block's
  // magnitude_bits().
  template <int kPairs>
  __device__ __forceinline__ void round(uint32_t (&pairs)[kPairs], uint32_t largest,
                                        OuterScale outer) const {
    const int first =
        fp8_exact_first_candidate(__uint_as_float(largest) * (outer.encode * (1.0F / kE2M1Max)));
    float magnitudes[2 * kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      magnitudes[2 * i] = fabsf(low_bf16(pairs[i])) * outer.encode;
      magnitudes[2 * i + 1] = fabsf(high_bf16(pairs[i])) * outer.encode;
    }
    float least = 0;
    float scale = 0;
#pragma unroll
    for (int candidate = 0; candidate < 3; ++candidate) {
      const float2 entry = entries[first + candidate];
      float codes[2 * kPairs];
      const auto run = [&](int i) { return round_run(magnitudes + 4 * i, entry.y, codes + 4 * i); };
      float error = 0;
      if constexpr (kPairs == 2) {
        error = sum_lanes<4>(run(0));
      } else {
        error = (run(0) + run(1)) + (run(2) + run(3));
      }
      error *= entry.x * entry.x;
      if (candidate > 0 && !(error < least)) continue;
      least = error;
      scale = entry.x;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) pairs[i] = pack_exact(codes[2 * i], codes[2 * i + 1]);
    }
#pragma unroll
    for (uint32_t& pair : pairs) pair = multiply_bf16(pair, pack_exact(scale, scale));
  }

  __device__ __forceinline__ Block16 round(Block16 block, OuterScale outer) const {
    round(block.pairs, block.magnitude_bits(), outer);
    return block;
  }

  // The E4M3 bytes of code * block scale for a lane's quarter of a block.
  __device__ __forceinline__ uint32_t round_quarter(uint2 four, OuterScale outer) const {
    uint32_t largest = magnitude_bits({four.x, four.y, 0, 0});
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    uint32_t pairs[2] = {four.x, four.y};
    round(pairs, largest, outer);
    const auto narrow = [](uint32_t magnitudes, uint32_t signs) -> uint32_t {
      const uint32_t pair = magnitudes | (signs & 0x80008000U);
      return __nv_cvt_float2_to_fp8x2({low_bf16(pair), high_bf16(pair)}, __NV_SATFINITE, __NV_E4M3);
    };
    return __byte_perm(narrow(pairs[0], four.x), narrow(pairs[1], four.y), 0x5410);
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

// The same for four BF16 values times `scale`.
__device__ __forceinline__ uint32_t scale_to_e4m3(uint2 four, float scale) {
  const auto narrow = [&](uint32_t pair) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({low_bf16(pair) * scale, high_bf16(pair) * scale},
                                    __NV_SATFINITE, __NV_E4M3);
  };
  return __byte_perm(narrow(four.x), narrow(four.y), 0x5410);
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
