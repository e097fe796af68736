// Register-level helpers: BF16 pairs and exchanges within a warp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "kernels/cuda/launch.cuh"

namespace minite::cuda {

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// For values that BF16 holds exactly.
__device__ __forceinline__ uint32_t pack_exact(float low, float high) {
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

__device__ __forceinline__ uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  const __nv_bfloat162 product = __hmul2_rn(reinterpret_cast<const __nv_bfloat162&>(a),
                                            reinterpret_cast<const __nv_bfloat162&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

// Value i of a pair in both halves. A multiplication takes such an operand for free.
__device__ __forceinline__ uint32_t twice_bf16(uint32_t pair, int i) {
  const auto& both = reinterpret_cast<const __nv_bfloat162&>(pair);
  const __nv_bfloat162 twice = i == 0 ? __low2bfloat162(both) : __high2bfloat162(both);
  return reinterpret_cast<const uint32_t&>(twice);
}

__device__ __forceinline__ float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_bf16(uint32_t pair) {
  return __uint_as_float(pair & 0xFFFF0000U);
}

__device__ __forceinline__ void unpack_bf16(uint4 vector, float* values) {
  const uint32_t pairs[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = low_bf16(pairs[i]);
    values[2 * i + 1] = high_bf16(pairs[i]);
  }
}

__device__ __forceinline__ uint4 pack_bf16(const float* values) {
  return {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]),
          pack_bf16(values[4], values[5]), pack_bf16(values[6], values[7])};
}

// Four values as E4M3 bytes, rounded to nearest and saturating.
__device__ __forceinline__ uint32_t pack_e4m3(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
  uint32_t word = 0;  // In one piece of assembly, the second conversion also joins the halves.
  asm volatile(
      "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
#else
  return __nv_fp8x4_e4m3(float4{a, b, c, d}).__x;
#endif
}

// Four E4M3 bytes times a factor, which stands in both halves of `factor`.
__device__ __forceinline__ uint32_t multiply_e4m3(uint32_t word, __half2 factor) {
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; .reg .b32 a, b; mov.b32 {low, high}, %0;\n"
      "cvt.rn.f16x2.e4m3x2 a, low; cvt.rn.f16x2.e4m3x2 b, high;\n"
      "mul.rn.f16x2 a, a, %1; mul.rn.f16x2 b, b, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f16x2 low, a; cvt.rn.satfinite.e4m3x2.f16x2 high, b;\n"
      "mov.b32 %0, {low, high}; }"
      : "+r"(word)
      : "r"(reinterpret_cast<const uint32_t&>(factor)));
  return word;
#else
  const auto product = [&](uint32_t pair) {
    return __hmul2_rn(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(pair), __NV_E4M3), factor);
  };
  return __nv_fp8x4_e4m3(product(word), product(word >> 16)).__x;
#endif
}

// The FP32 bits of the largest magnitude among eight BF16 values. NaN counts as the largest.
__device__ __forceinline__ uint32_t magnitude_bits(uint4 vector) {
  constexpr uint32_t kNoSigns = 0x7FFF7FFFU;
  const uint32_t pair = __vmaxu2(__vmaxu2(vector.x & kNoSigns, vector.y & kNoSigns),
                                 __vmaxu2(vector.z & kNoSigns, vector.w & kNoSigns));
  return max(pair << 16, pair & 0xFFFF0000U);
}

// Starts bringing the memory around `address` into the L2 cache.
__device__ __forceinline__ void prefetch_sector(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

inline constexpr float kLog2E = 1.44269504F;

__device__ __forceinline__ float reciprocal_approx(float value) {
  float result = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

__device__ __forceinline__ float exp2_approx(float value) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Sums over each run of kLanes lanes. Every lane gets the same bits.
template <int kLanes>
__device__ __forceinline__ float sum_lanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// The sum over this lane and those below it.
__device__ __forceinline__ int sum_up_to_lane(int value) {
#pragma unroll
  for (unsigned step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  return value;
}

// Transposes an 8 x 8 matrix of 16-bit values, of which lane l holds pair l % 4 of row l / 4.
__device__ __forceinline__ uint32_t transpose_8x8(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Among four neighbouring lanes, word j of lane t becomes word t of lane j.
__device__ __forceinline__ uint4 transpose_quad(uint4 words) {
  const auto swap = [](uint32_t& first, uint32_t& second, int step) {
    const bool upper = (threadIdx.x & step) != 0;
    const uint32_t taken = __shfl_xor_sync(kAllLanes, upper ? first : second, step);
    first = upper ? taken : first;
    second = upper ? second : taken;
  };
  swap(words.x, words.y, 1);
  swap(words.z, words.w, 1);
  swap(words.x, words.z, 2);
  swap(words.y, words.w, 2);
  return words;
}

}  // namespace minite::cuda
