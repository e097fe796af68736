// A tile's sums on sm_120: in registers, by block-scaled mma.sync. Each warp has 32 features.
#pragma once

#include "kernels/cuda/blackwell/stage.h"
#include "kernels/cuda/collective.cuh"
#include "kernels/cuda/mma.cuh"

namespace minite::cuda::blackwell {

class RegisterSums {
 public:
  static constexpr int kStages = 2;  // A block has at most 99 KiB.
  struct Shared {};

  __device__ __forceinline__ RegisterSums(Shared&, int num_tokens) : num_tokens_(num_tokens) {}

  __device__ __forceinline__ void settle() {}

  __device__ __forceinline__ void add(const Stage& stage, int steps) {
    for (int step = 0; step < steps; ++step) {
      uint4 features[kFeatureGroups];
      uint32_t feature_scales[kFeatureGroups];
#pragma unroll
      for (int f = 0; f < kFeatureGroups; ++f) {
        features[f] = codes(stage.features, top(f), step);
        feature_scales[f] = scales(stage.features, top(f) + fragment::scaled_feature(lane()), step);
      }
#pragma unroll
      for (int t = 0; t < kTokenGroups; t += 2) {
        if (8 * t >= num_tokens_) break;
        const uint4 tokens = codes(stage.tokens, 8 * t, step);
        const int row = 8 * t + fragment::scaled_token(lane());
        const uint32_t upper = scales(stage.tokens, row, step);
        const uint32_t lower = scales(stage.tokens, row + 8, step);
#pragma unroll
        for (int f = 0; f < kFeatureGroups; ++f) {
          multiply(sums_[f][t], features[f], feature_scales[f], {tokens.x, tokens.z}, upper);
          multiply(sums_[f][t + 1], features[f], feature_scales[f], {tokens.y, tokens.w}, lower);
        }
      }
    }
  }

  // Calls store(feature, token, sum) for at least the tile's tokens.
  template <typename Store>
  __device__ __forceinline__ void finish(Store store) {
#pragma unroll
    for (int t = 0; t < kTokenGroups; ++t) {
#pragma unroll
      for (int f = 0; f < kFeatureGroups; ++f) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          store(top(f) + lane() / 4 + i / 2 * 8, 8 * t + lane() % 4 * 2 + i % 2, sums_[f][t][i]);
        }
      }
    }
  }

 private:
  static constexpr int kFeatureGroups = kTileRows / 16 / (kStageThreads / kWarpLanes);
  static constexpr int kTokenGroups = kTileRows / 8;

  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarpLanes; }

  __device__ __forceinline__ static int top(int feature_group) {
    return (threadIdx.x / kWarpLanes * kFeatureGroups + feature_group) * 16;
  }

  // The step's first chunk of rows 0 to 7 and of rows 8 to 15, then its second.
  __device__ __forceinline__ static uint4 codes(const StagedRows& rows, int top, int step) {
    return load_matrices<false>(
        reinterpret_cast<const uint4*>(rows.codes + fragment::chunk_offset(top, step, lane())));
  }

  __device__ __forceinline__ static uint32_t scales(const StagedRows& rows, int row, int step) {
    return *reinterpret_cast<const uint32_t*>(rows.scales + StagedRows::scale_offset(row, step));
  }

  __device__ __forceinline__ static void multiply(float (&sums)[4], uint4 a, uint32_t a_scales,
                                                  uint2 b, uint32_t b_scales) {
    asm volatile(
        "mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col"
        ".f32.e2m1.e2m1.f32.ue4m3 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3},"
        " %10, {0, 0}, %11, {0, 0};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(a_scales), "r"(b_scales));
  }

  int num_tokens_;
  float sums_[kFeatureGroups][kTokenGroups][4] = {};
};

}  // namespace minite::cuda::blackwell
