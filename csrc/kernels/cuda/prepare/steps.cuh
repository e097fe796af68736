// The arithmetic of the row-wise steps. Every kernel that runs one calls these, to round alike.
#pragma once

#include "kernels/cuda/block16.cuh"
#include "kernels/cuda/families.h"

namespace minite::cuda {

// Up to this many threads take a block of a row each. A norm's sum follows the cut into threads.
inline constexpr int kShortRowThreads = 320;

__device__ __forceinline__ uint32_t swiglu_pair(uint32_t gate, uint32_t up) {
  const auto silu = [](float x) { return x * reciprocal_approx(1.0F + exp2_approx(x * -kLog2E)); };
  return pack_bf16(silu(low_bf16(gate)) * low_bf16(up), silu(high_bf16(gate)) * high_bf16(up));
}

__device__ __forceinline__ uint32_t geglu_pair(uint32_t gate, uint32_t up) {
  const auto gelu = [](float x) {
    return x * reciprocal_approx(1.0F + exp2_approx(gelu_logit(x) * -kLog2E));
  };
  return pack_bf16(gelu(low_bf16(gate)) * low_bf16(up), gelu(high_bf16(gate)) * high_bf16(up));
}

__device__ __forceinline__ uint32_t add_pair(uint32_t a, uint32_t b) {
  const __nv_bfloat162 sum = __hadd2_rn(reinterpret_cast<const __nv_bfloat162&>(a),
                                        reinterpret_cast<const __nv_bfloat162&>(b));
  return reinterpret_cast<const uint32_t&>(sum);
}

// The gain comes first, so the row's largest result is that of its largest product with the gain.
__device__ __forceinline__ uint32_t norm_pair(uint32_t x, uint32_t gain, float scale) {
  return pack_bf16((low_bf16(x) * low_bf16(gain)) * scale,
                   (high_bf16(x) * high_bf16(gain)) * scale);
}

// A row's sum of squares, in shared memory. A barrier must come between add() and scale().
struct RowSquares {
  float4 of_warps[8];

  __device__ __forceinline__ void clear() {
    if (threadIdx.x >= blockDim.x / 32 && threadIdx.x < 32) slot(threadIdx.x) = 0;
  }

  __device__ __forceinline__ void add(float own) {
    const float sum = sum_lanes<32>(own);
    if (threadIdx.x % 32 == 0) slot(threadIdx.x / 32) = sum;
  }

  __device__ __forceinline__ float scale(const PrepareArgs& args) const {
    const auto sum = [](float4 four) { return (four.x + four.y) + (four.z + four.w); };
    float total = sum(of_warps[0]) + sum(of_warps[1]);
#pragma unroll 1
    for (unsigned i = 2; 128 * i < blockDim.x; ++i) total += sum(of_warps[i]);
    return rsqrtf(fmaf(total, reciprocal_approx(static_cast<float>(args.k)), args.epsilon));
  }

 private:
  __device__ __forceinline__ float& slot(unsigned warp) {
    return reinterpret_cast<float*>(of_warps)[warp];
  }
};

// Returns the amax by which a row is quantised, of which `own` is the largest magnitude. A thread
// that `stores` leaves the multiplier that stands for it. `place` is the row's in args.amax.
__device__ __forceinline__ float choose_amax(const PrepareArgs& args, Rule rule, bool fp8,
                                             float own, bool live, bool stores, int64_t place = 0) {
  const float used = live && args.amax != nullptr ? args.amax[place] : own;
  if (live && stores) {
    const float multiplier = fp8 ? fp8_row_multiplier(used, own) : outer_multiplier(rule, used);
    args.operand.multipliers[blockIdx.x] = own <= kFloatMax ? multiplier : own;
  }
  return used;
}

// For a few rows of quantised activations on Hopper, where `sum` is not `x`. A norm's rows must
// be short, and a given amax must be one for all rows.
void prepare_quarters(const PrepareArgs& args, Stream stream);

}  // namespace minite::cuda
