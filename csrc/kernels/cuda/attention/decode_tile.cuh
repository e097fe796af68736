// The two products of decoding, over one tile of the cache in shared memory.
//
// Up to eight query heads are rows of an `mma.sync` for the scores, and its columns for the values,
// which halves those products. With score_rows() they are the columns of both. Its sums over 16
// have the bits of prefill's `wgmma`. Outer scales are powers of two, so they can wait for the
// scores and weights.
#pragma once

#include "kernels/cuda/attention/page.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/mma.cuh"

namespace minite::cuda {

// The left operand of the scores, for each 16 dimensions and each lane. Rows 0 to 7 (x and z) are
// the queries, and rows 8 to 15 are stored as zeros, so that an operand is one load with no
// registers to clear. Heads of two slices come four at a time, and fill the eight rows twice.
template <int kDim>
using QueryOperands = uint4[kDim / 16][32 * kSliceDim<kDim> / kDim];

// One strip of 32 tokens, eight tokens to a word. A lane gets units 2 * (lane % 4) and the next of
// token lane / 4; transposed, it gets unit lane / 4 of tokens 2 * (lane % 4) and the next.
template <bool kTransposed>
__device__ __forceinline__ void load_strip(uint32_t (&words)[4], const uint4* tokens) {
  const uint4 four = load_matrices<kTransposed>(tokens + threadIdx.x % 32);
  words[0] = four.x;
  words[1] = four.y;
  words[2] = four.z;
  words[3] = four.w;
}

template <KvFormat kFormat, int kDim>
struct DecodeTile {
  using Page = Piece<kFormat, kDim>;
  static constexpr int kPerUnit = Page::kPerUnit;
  static constexpr int kSlices = kDim / kSliceDim<kDim>;
  using Queries = QueryOperands<kDim>;
  // The runs of eight block scales in the part of a tile that one warp multiplies. Several lanes
  // use each, so the warp widens them once for all.
  static constexpr int kWideScales = kSlices * 32;

  Page pages[kTileKeys / kPageTokens];

  // For a quarter of the keys, or for 32 dimensions in each slice of the values.
  __device__ __forceinline__ void widen_scales(uint4* wide, bool is_values, int share) const {
    if constexpr (kFormat == KvFormat::kNvfp4) {
      const int lane = threadIdx.x % 32;
      const uint8_t* run =
          is_values ? pages[lane / 16].scales + share % (kDim / 32) * 128 + lane % 16 * 8
                    : pages[share / 2].scales + share % 2 * 2 * kDim + lane * 8 % (2 * kDim);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const uint8_t* own = run + slice * (is_values ? 512 : 256);
        wide[32 * slice + lane] = cuda::widen_scales(*reinterpret_cast<const uint2*>(own));
      }
      __syncwarp();
    }
  }

  // Operands for a page's tokens [32 * half, +32) and dimensions [32 * part, +32), as
  // pairs[eight tokens][eight dimensions]. `runs` are the eight runs of their wide scales.
  template <bool kTransposed>
  static __device__ __forceinline__ void widen(uint32_t (&pairs)[4][4], const Page& page,
                                               const uint4* runs, int half, int part) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int strip = 0; strip < 4 / kPerUnit; ++strip) {
      uint32_t words[4];
      load_strip<kTransposed>(words, page.strips[part * 4 / kPerUnit + strip] + 32 * half);
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        uint32_t* out = pairs[eight] + strip * kPerUnit;
        if constexpr (kFormat == KvFormat::kBf16) {
          out[0] = words[eight];
        } else if constexpr (kFormat == KvFormat::kFp8) {
          out[0] = widen_fp8(words[eight], 0);
          out[1] = widen_fp8(words[eight], 1);
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint4 run = runs[kTransposed ? i / 2 * 4 + lane % 4 : lane / 4];
            const uint32_t two = eight == 0   ? run.x
                                 : eight == 1 ? run.y
                                 : eight == 2 ? run.z
                                              : run.w;
            out[i] = widen_nvfp4(words[eight], i, kTransposed ? two : twice_bf16(two, i / 2));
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

  // As keys: q . k for one quarter of the tile.
  __device__ __forceinline__ void score(float (&scores)[8], const Queries& queries,
                                        const uint4* wide, int quarter) const {
    float sums[4][4] = {};
#pragma unroll
    for (int part = 0; part < kDim / 32; ++part) {
      uint32_t pairs[4][4];
      widen<false>(pairs, pages[quarter / 2], wide + 8 * part, quarter % 2, part);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint4 a = queries[2 * part + step][threadIdx.x % (32 / kSlices)];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          multiply_16x8(sums[i], a, pairs[i][2 * step], pairs[i][2 * step + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = sums[i / 2][i % 2];
    apply_outer(scores, quarter);
  }

  // As apply_outer(), where lane 4g + t has tokens g, g + 8, ... of the quarter.
  template <int kQueries>
  __device__ __forceinline__ void apply_outer_to_rows(float (&numbers)[kQueries][4],
                                                      int quarter) const {
    if constexpr (kFormat != KvFormat::kBf16) {
      const int lane = threadIdx.x % 32;
      const auto* eights = reinterpret_cast<const uint4*>(pages[quarter / 2].outers);
      float outers[8];
      unpack_bf16(load_matrices<true>(eights + quarter % 2 * 4 + lane / 8 % 2 * 2 + lane % 2),
                  outers);
#pragma unroll
      for (int i = 0; i < 4 * kQueries; ++i) numbers[i / 4][i % 4] *= outers[i % 4];
    }
  }

  // As score(), with half the products. `queries` are the right operands for each 16 dimensions.
  // Lane 4g + t gets column 2t + q against key g + 8 * i in scores[q][i].
  template <int kQueries>
  __device__ __forceinline__ void score_rows(float (&scores)[kQueries][4],
                                             const uint32_t (&queries)[kDim / 8], const uint4* wide,
                                             int quarter) const {
    float sums[2][4] = {};
#pragma unroll
    for (int part = 0; part < kDim / 32; ++part) {
      uint32_t pairs[4][4];
      widen<false>(pairs, pages[quarter / 2], wide + 8 * part, quarter % 2, part);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int key = j % 2 * 2;
        const int dim = j / 2 * 2;
        multiply_16x8(
            sums[j % 2],
            {pairs[key][dim], pairs[key + 1][dim], pairs[key][dim + 1], pairs[key + 1][dim + 1]},
            queries[4 * part + dim], queries[4 * part + dim + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kQueries; ++i)
      scores[i / 4][i % 4] = sums[i % 4 / 2][i % 2 * 2 + i / 4];
    apply_outer_to_rows(scores, quarter);
  }

  // As values: adds one quarter's weighted values, for 32 dimensions. `weights` are the lane's
  // eight numbers. Lane 4g + t has dimension 16 * j + 8 * (i / 2) + g of query 2t + i % 2 in
  // sums[j][i]. With kPartial, only the first `tokens` of the quarter have been written.
  template <bool kPartial>
  __device__ __forceinline__ void accumulate(float (&sums)[2][4], const uint4& weights,
                                             const uint4* wide, int quarter, int part,
                                             int tokens) const {
    uint32_t pairs[4][4];
    const int slice = kSlices > 1 ? part / 4 : 0;
    widen<true>(pairs, pages[quarter / 2], wide + 32 * slice + 8 * quarter, quarter % 2, part);
    const uint4 four = weights;
    uint32_t right[4] = {four.x, four.y, four.z, four.w};
    if constexpr (kPartial) {
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        const int written = tokens - 8 * eight - 2 * static_cast<int>(threadIdx.x % 4);
        const uint32_t mask = written > 1 ? ~0U : written == 1 ? 0xFFFFU : 0U;
        right[eight] &= mask;
#pragma unroll
        for (uint32_t& pair : pairs[eight]) pair &= mask;
      }
    }
    add_weighted(sums, pairs, right);
  }

  // 32 dimensions of 32 values, each times its weight for eight queries.
  static __device__ __forceinline__ void add_weighted(float (*sums)[4],
                                                      const uint32_t (&pairs)[4][4],
                                                      const uint32_t* weights) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int key = j / 2 * 2;
      const int dim = j % 2 * 2;
      multiply_16x8(
          sums[j % 2],
          {pairs[key][dim], pairs[key][dim + 1], pairs[key + 1][dim], pairs[key + 1][dim + 1]},
          weights[key], weights[key + 1]);
    }
  }
};

}  // namespace minite::cuda
