// Quantises a block of activations straight to what the tensor cores multiply: code * block scale.
// The values are those of format/nvfp4.h; the 4-bit codes themselves are never formed.
#pragma once

#include <cuda_fp8.h>

#include "format/fp8.h"
#include "kernels/cuda/block16.cuh"

namespace minite::cuda {

// round_e2m1_magnitude() below 7, in three instructions. The last bit of 2^22 times the magnitude
// is worth one step of the codes there, so the first subtraction does the rounding.
MINITE_INLINE float round_e2m1_in_range(float magnitude) {
  const float coarse = fmaxf(magnitude, 1.5F);
  return fmaf(coarse, 0x1p22F, -fmaf(coarse, 0x1p22F, -magnitude));
}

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

  // The magnitudes of code * block scale, in BF16.
  __device__ __forceinline__ Block16 round(const Block16& block, OuterScale outer) const {
    Block16 codes;
    const float scale =
        choose_codes<true>(block.pairs, block.magnitude_bits(), outer, codes.pairs,
                           [](const float* two) { return pack_exact(two[0], two[1]); });
#pragma unroll
    for (uint32_t& pair : codes.pairs) pair = multiply_bf16(pair, pack_exact(scale, scale));
    return codes;
  }

  // The E4M3 bytes of code * block scale. kOwnAmax promises that no value exceeds `outer.amax`.
  template <bool kOwnAmax>
  __device__ __forceinline__ uint4 round_block(const Block16& block, OuterScale outer) const {
    uint32_t words[4];
    round_to_bytes<!kOwnAmax>(block.pairs, block.magnitude_bits(), outer, words);
    return {words[0], words[1], words[2], words[3]};
  }

  // The same for a block or a quarter of one, as choose_codes() takes them. The candidates' codes
  // wait as bytes, which spares registers. FP16 holds each product exactly.
  template <bool kMayExceed, int kWords>
  __device__ __forceinline__ void round_to_bytes(const uint32_t (&pairs)[2 * kWords],
                                                 uint32_t largest, OuterScale outer,
                                                 uint32_t (&words)[kWords]) const {
    uint32_t signs[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) signs[i] = __byte_perm(pairs[2 * i], pairs[2 * i + 1], 0x7531);
    const __half2 scale = __float2half2_rn(choose_codes<kMayExceed>(
        pairs, largest, outer, words,
        [](const float* four) { return pack_e4m3(four[0], four[1], four[2], four[3]); }));
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words[i] = multiply_e4m3(words[i], scale) | (signs[i] & 0x80808080U);
  }

 private:
  // Rounds four magnitudes under one scale, and returns their squared error.
  static __device__ __forceinline__ float round_run(const float* magnitudes, float reciprocal,
                                                    bool saturates, float* codes) {
    float error = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scaled = magnitudes[i] * reciprocal;
      codes[i] = round_e2m1_in_range(saturates ? fminf(scaled, kE2M1Max) : scaled);
      error = fmaf(scaled - codes[i], scaled - codes[i], error);
    }
    return error;
  }

  // Fills `best` with pack() of the codes' magnitudes, and returns the block scale. The pairs are
  // a whole block, or a quarter of the one that four neighbouring lanes hold. `largest` is the
  // block's magnitude_bits(). Only the first candidate can be too small for the block, unless
  // values may exceed the amax.
  template <bool kMayExceed, int kPairs, int kWords, typename Pack>
  __device__ __forceinline__ float choose_codes(const uint32_t (&pairs)[kPairs], uint32_t largest,
                                                OuterScale outer, uint32_t (&best)[kWords],
                                                Pack pack) const {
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
      const auto run = [&](int i) {
        return round_run(magnitudes + 4 * i, entry.y, kMayExceed || candidate == 0, codes + 4 * i);
      };
      float error = 0;
      if constexpr (kPairs == 2) {
        error = sum_lanes<4>(run(0));
      } else {
        error = (run(0) + run(1)) + (run(2) + run(3));
      }
      error *= entry.x * entry.x;
      const bool wins = candidate == 0 || error < least;
      least = wins ? error : least;
      scale = wins ? entry.x : scale;
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const uint32_t word = pack(codes + 2 * kPairs / kWords * i);
        best[i] = wins ? word : best[i];
      }
    }
    return scale;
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
