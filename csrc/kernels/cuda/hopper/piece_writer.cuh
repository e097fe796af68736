// The epilogue of the GEMM for few tokens. A piece is one warp's 16 features of 8 tokens.
#pragma once

#include "kernels/cuda/hopper/operands.cuh"

namespace minite::cuda {

// It reads all that it needs of global memory before the sums are ready. kAligned says that n is a
// multiple of 4.
template <typename Weights, bool kAligned>
class PieceWriter {
 public:
  __device__ PieceWriter(const GemmArgs& args, int64_t first_feature, int first_token, int tokens,
                         const float* token_multipliers)
      : token_multipliers_(reinterpret_cast<const float2*>(token_multipliers)),
        n_(args.n),
        tokens_(tokens) {
    const int64_t mine = first_feature + lane_ % 2 * 8 + lane_ % 4 / 2 * 4;
    out_ = args.out + (first_token + lane_ / 4) * args.n + mine;
    features_ = static_cast<int>(args.n - mine);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t feature = min(first_feature + lane_ / 4 + 8 * i, args.n - 1);
      multipliers_[i] = args.weight_multipliers ? args.weight_multipliers[feature] : 1.0F;
      biases_[i] = args.bias ? to_float(args.bias[feature]) : 0.0F;
    }
  }

  // Takes a lane's sums for two tokens of two features, eight apart.
  __device__ void write(int piece, float2 upper, float2 lower) const {
    const float2 scale = token_multipliers_[4 * piece + lane_ % 4];
    const auto features = [&](float2 sums, int i) {
      return transpose_8x8(
          pack_bf16(finish<Weights>(sums.x, scale.x, multipliers_[i], biases_[i]),
                    finish<Weights>(sums.y, scale.y, multipliers_[i], biases_[i])));
    };
    const uint32_t low = features(upper, 0);
    const uint32_t high = features(lower, 1);
    const bool odd = lane_ % 2 == 1;
    const uint32_t taken = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
    store(piece, odd ? uint2{taken, high} : uint2{low, taken});
  }

 private:
  // It does not branch, so that the pieces of a warp overlap.
  __device__ void store(int piece, uint2 four) const {
    const int features = 8 * piece + lane_ / 4 < tokens_ ? features_ : 0;
    Bf16* out = out_ + 8 * piece * n_;
    if constexpr (kAligned) {
      asm volatile(
          "{ .reg .pred p; setp.gt.s32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(out),
          "r"(four.x), "r"(four.y), "r"(features));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < features)
          out[i] = {static_cast<uint16_t>((i < 2 ? four.x : four.y) >> (16 * (i % 2)))};
      }
    }
  }

  const int lane_ = threadIdx.x % 32;
  const float2* token_multipliers_;
  int64_t n_;
  int tokens_;
  Bf16* out_;     // four neighbouring features of token lane / 4 of the first piece
  int features_;  // how many lie inside the matrix from there on
  float multipliers_[2];
  float biases_[2];
};

}  // namespace minite::cuda
