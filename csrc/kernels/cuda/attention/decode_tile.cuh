// The two products of decoding, over one tile of the cache in shared memory.
//
// Up to eight query heads are the first rows of an `mma.sync`, whose sums over 16 have the bits of
// prefill's `wgmma`. Outer scales are powers of two, so they can wait for the scores and weights.
#pragma once

#include "kernels/cuda/attention/page.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/hopper/async.cuh"

namespace minite::cuda {

// Only sums[0] and sums[1] belong to a query.
__device__ __forceinline__ void multiply_eight_rows(float (&sums)[4], uint32_t a0, uint32_t a1,
                                                    uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %8, %5, %8},"
      " {%6, %7}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(b0), "r"(b1), "r"(0U));
}

// One strip of 32 tokens, eight tokens to a word. A lane gets units 2 * (lane % 4) and the next of
// token lane / 4; transposed, it gets unit lane / 4 of tokens 2 * (lane % 4) and the next.
template <bool kTransposed>
__device__ __forceinline__ void load_strip(uint32_t (&words)[4], const uint4* tokens) {
  const uint32_t address = shared_address(tokens + threadIdx.x % 32);
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

template <KvFormat kFormat, int kDim>
struct DecodeTile {
  using Page = Piece<kFormat, kDim>;
  static constexpr int kPerUnit = Page::kPerUnit;

  Page pages[kTileKeys / kPageTokens];

  // Operands for tokens [32 * quarter, +32) and dimensions [32 * part, +32), as
  // pairs[eight tokens][eight dimensions].
  template <bool kTransposed>
  __device__ __forceinline__ void widen(uint32_t (&pairs)[4][4], int quarter, int part) const {
    const Page& page = pages[quarter / 2];
    const int first = quarter % 2 * 32;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int strip = 0; strip < 4 / kPerUnit; ++strip) {
      uint32_t words[4];
      load_strip<kTransposed>(words, page.strips[part * 4 / kPerUnit + strip] + first);
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        uint32_t* out = pairs[eight] + strip * kPerUnit;
        if constexpr (kFormat == KvFormat::kBf16) {
          out[0] = words[eight];
        } else if constexpr (kFormat == KvFormat::kFp8) {
          out[0] = widen_fp8(words[eight], 0);
          out[1] = widen_fp8(words[eight], 1);
        } else {
          const uint8_t* scales =
              page.scales[part][first + 8 * eight + (kTransposed ? lane % 4 * 2 : lane / 4)];
          const uint32_t bytes = kTransposed ? *reinterpret_cast<const uint32_t*>(scales)
                                             : *reinterpret_cast<const uint16_t*>(scales);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint32_t selector = (kTransposed ? 0x4240U : 0x4040U) + i / 2 * 0x0101U;
            out[i] = widen_nvfp4(words[eight], i, widen_scales(__byte_perm(bytes, 0, selector)));
          }
        }
      }
    }
  }

  // Multiplies a lane's eight numbers of a quarter by their tokens' outer scales.
  __device__ __forceinline__ void apply_outer(float (&numbers)[8], int quarter) const {
    if constexpr (kFormat != KvFormat::kBf16) {
      const auto* outers =
          reinterpret_cast<const uint32_t*>(pages[quarter / 2].outers + quarter % 2 * 32);
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        const uint32_t pair = outers[4 * eight + threadIdx.x % 4];
        numbers[2 * eight] *= low_bf16(pair);
        numbers[2 * eight + 1] *= high_bf16(pair);
      }
    }
  }

  // As keys: q . k for one quarter of the tile. queries[i] holds dimensions 8 * i + 2 * (lane % 4).
  __device__ __forceinline__ void score(float (&scores)[8], const uint32_t (&queries)[kDim / 8],
                                        int quarter) const {
    float sums[4][4] = {};
#pragma unroll
    for (int part = 0; part < kDim / 32; ++part) {
      uint32_t pairs[4][4];
      widen<false>(pairs, quarter, part);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int d = i / 4 * 2;
        multiply_eight_rows(sums[i % 4], queries[4 * part + d], queries[4 * part + d + 1],
                            pairs[i % 4][d], pairs[i % 4][d + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = sums[i / 2][i % 2];
    apply_outer(scores, quarter);
  }

  // As values: adds one quarter's weighted values, for 32 dimensions. With kPartial, only the first
  // `tokens` of the quarter have been written.
  template <bool kPartial>
  __device__ __forceinline__ void accumulate(float (&sums)[4][4], uint4 weights, int quarter,
                                             int part, int tokens) const {
    uint32_t pairs[4][4];
    widen<true>(pairs, quarter, part);
    uint32_t a[4] = {weights.x, weights.y, weights.z, weights.w};
    if constexpr (kPartial) {
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        const int written = tokens - 8 * eight - 2 * static_cast<int>(threadIdx.x % 4);
        const uint32_t mask = written > 1 ? ~0U : written == 1 ? 0xFFFFU : 0U;
        a[eight] &= mask;
#pragma unroll
        for (uint32_t& pair : pairs[eight]) pair &= mask;
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int k = i / 4 * 2;
      multiply_eight_rows(sums[i % 4], a[k], a[k + 1], pairs[k][i % 4], pairs[k + 1][i % 4]);
    }
  }
};

}  // namespace minite::cuda
