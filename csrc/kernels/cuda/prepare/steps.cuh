// The arithmetic of the row-wise steps. Every kernel that runs one calls these, to round alike.
#pragma once

#include "format/fp8.h"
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

  static __device__ __forceinline__ float per_value(const PrepareArgs& args) {
    return reciprocal_approx(static_cast<float>(args.k));
  }

  __device__ __forceinline__ float scale(float per_value, float epsilon) const {
    const auto sum = [](float4 four) { return (four.x + four.y) + (four.z + four.w); };
    float total = sum(of_warps[0]) + sum(of_warps[1]);
#pragma unroll 1
    for (unsigned i = 2; 128 * i < blockDim.x; ++i) total += sum(of_warps[i]);
    return rsqrtf(fmaf(total, per_value, epsilon));
  }

 private:
  __device__ __forceinline__ float& slot(unsigned warp) {
    return reinterpret_cast<float*>(of_warps)[warp];
  }
};

// The multiplier of a row that is quantised by the amax `used`, and whose own amax is `own`.
__device__ __forceinline__ float row_multiplier(Rule rule, bool fp8, float used, float own) {
  const float multiplier = fp8 ? fp8_row_multiplier(used, own) : outer_multiplier(rule, used);
  return own <= kFloatMax ? multiplier : own;
}

// Blocks start early, on the few multiprocessors that the kernel before left idle. Asking for this
// much memory keeps more than their share from crowding onto one.
inline size_t spreading_bytes(const PrepareArgs& args) {
  const bool short_copy = args.op == RowOp::kCopy && args.k <= kShortRowThreads * kBlockSize;
  if (short_copy && args.rows > 8 && args.rows <= 32) return size_t{56} * 1024;
  if (!is_gated(args.op) && args.rows > 32 && args.rows <= 64) return size_t{100} * 1024;
  const int64_t share = ceil_div(args.rows, multiprocessors());
  return share >= 2 && share <= 4 ? size_t{228} * 1024 / (share + 1) : 0;
}

// For Widened::kE4M3 on Hopper. Returns false, with nothing done, if it has no kernel for the case.
bool prepare_few_rows(const PrepareArgs& args, Stream stream);

}  // namespace minite::cuda
