// QK-norm and RoPE for one head, spread over kDim / 16 neighbouring lanes.
#pragma once

#include "kernels/attention_kernels.h"
#include "kernels/cuda/block16.cuh"

namespace minite::cuda {

template <int kDim>
struct Rope {
  static constexpr int kLanes = kDim / kBlockSize;

  alignas(16) float cosines[kBlockSize];
  alignas(16) float sines[kBlockSize];

  static __device__ __forceinline__ int column() { return threadIdx.x % kLanes * kBlockSize; }

  __device__ __forceinline__ Rope(const QkvArgs& input, int position) {
    const float* angles = input.rope + int64_t{position} * kDim + column() % (kDim / 2);
    const float sign = column() < kDim / 2 ? -1.0F : 1.0F;
#pragma unroll
    for (int i = 0; i < kBlockSize; i += 4) {
      *reinterpret_cast<float4*>(cosines + i) = *reinterpret_cast<const float4*>(angles + i);
      const float4 four = *reinterpret_cast<const float4*>(angles + kDim / 2 + i);
      *reinterpret_cast<float4*>(sines + i) = {sign * four.x, sign * four.y, sign * four.z,
                                               sign * four.w};
    }
  }

  // `head` counts through the fused projection: queries, keys, values.
  static __device__ __forceinline__ Block16 gain(const QkvArgs& input, int head) {
    if (input.q_gain == nullptr) return {};
    return Block16::load((head < input.shape.heads ? input.q_gain : input.k_gain) + column());
  }

  static __device__ __forceinline__ Block16 load(const QkvArgs& input, int64_t row, int head) {
    const int heads = input.shape.heads + 2 * input.shape.kv_heads;
    return Block16::load(input.qkv + (row * heads + head) * kDim + column());
  }

  // Values pass through as they are. The whole warp must call it.
  __device__ __forceinline__ Block16 turn(const QkvArgs& input, int head, const Block16& x,
                                          const Block16& gain) const {
    float values[kBlockSize];
    x.widen(values);
    if (input.q_gain != nullptr) {
      const float scale = rsqrtf(sum_lanes<kLanes>(x.sum_of_squares()) / kDim + input.epsilon);
#pragma unroll
      for (int i = 0; i < kBlockSize; ++i) values[i] = (values[i] * scale) * gain[i];
    }
    const Block16 turned = Block16::round([&](int i) {
      return values[i] * cosines[i] + __shfl_xor_sync(kAllLanes, values[i], kLanes / 2) * sines[i];
    });
    return head < input.shape.heads + input.shape.kv_heads ? turned : x;
  }
};

}  // namespace minite::cuda
