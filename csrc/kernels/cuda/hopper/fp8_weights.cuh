// `fp8_exact` weights stay 4-bit in memory, and widen to E4M3 in registers by table look-up.
#pragma once

#include "kernels/cuda/hopper/operands.cuh"

namespace minite::cuda {

// 64 features by one step, in the order that a warpgroup's threads want them. In each half of the
// step a thread has one whole 16-block of two features, so one look-up serves 16 codes; the
// activations' columns are permuted to match.
struct Fp8Tile {
  uint4 codes[2][kWarpgroupThreads];     // x, y: feature lane / 4; z, w: eight features on
  uint8_t scales[kWarpgroupThreads][4];  // halved E4M3 bytes (all allowed ones are even)

  // Where Fp8Weights::widen() wants the sign of each of a word's eight codes.
  template <bool kPack>
  static __device__ __forceinline__ uint32_t move_signs(uint32_t word) {
    uint32_t moved = word & 0x77777777U;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int standard = 4 * i + 3;
      const int place = i < 4 ? 8 * i + 7 : 8 * (i - 4) + 3;
      moved |= ((word >> (kPack ? standard : place)) & 1U) << (kPack ? place : standard);
    }
    return moved;
  }

  // Moves a thread's share from the standard layout, or back. `feature` is the upper of its two.
  template <bool kPack>
  __device__ void convert(const PackArgs& args, int64_t feature, int step) {
    const int thread = threadIdx.x;
    const int64_t blocks = args.k / kBlockSize;
    auto* standard = reinterpret_cast<uint2*>(args.codes);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t block = step * 8 + i / 2 * 4 + thread % 4;
      const bool inside = feature + i % 2 * 8 < args.n && block < blocks;
      const int64_t index = (feature + i % 2 * 8) * blocks + block;
      uint2& packed = reinterpret_cast<uint2*>(&codes[i / 2][thread])[i % 2];
      if constexpr (kPack) {
        const uint2 words = inside ? standard[index] : uint2{};
        packed = {move_signs<true>(words.x), move_signs<true>(words.y)};
        scales[thread][i] = inside ? args.block_scales[index] / 2 % 64 : 0;
      } else if (inside) {
        standard[index] = {move_signs<false>(packed.x), move_signs<false>(packed.y)};
        args.block_scales[index] = scales[thread][i] * 2;
      }
    }
  }
};

struct Fp8Weights : StoredTiles<Fp8Tile, kTileRowBytes> {
  using StoredTiles::StoredTiles;
  using Tile = Fp8Tile;
  using Partial = HalfPair;

  static constexpr float kSumFactor = 1;
  static constexpr int kElementBytes = 1;
  static constexpr int kStepElements = kTileRowBytes;
  static constexpr int kLongestSum = kLongestFp8Sum;

  // For each halved scale, the E4M3 bytes of its products with the eight E2M1 magnitudes.
  struct Table {
    uint2 rows[64];

    __device__ __forceinline__ uint2 find(uint32_t scales, int byte) const {
      const uint32_t address =
          __dp4a(scales, uint32_t{sizeof(uint2)} << (8 * byte), shared_address(rows));
      return *static_cast<const uint2*>(__cvta_shared_to_generic(address));
    }

    __device__ __forceinline__ void fill(int thread) {
      if (thread >= 64) return;
      const __half2 scale = __nv_cvt_fp8x2_to_halfraw2(0x0202 * thread, __NV_E4M3);
      rows[thread] = {multiply_e4m3(0x3C383000U, scale),   // 0, 0.5, 1 and 1.5
                      multiply_e4m3(0x4C484440U, scale)};  // 2, 3, 4 and 6
    }
  };

  static int64_t operand_columns(int64_t k) { return ceil_div(k, 64) * 64; }

  // A word holds eight magnitudes in its nibbles. The spare bits hold the signs, placed where the
  // first four results want them and four bits below where the last four do.
  static __device__ __forceinline__ void widen_word(uint32_t word, uint2 row, uint32_t& first,
                                                    uint32_t& second) {
    const auto look_up = [&](uint32_t selectors) {
      uint32_t bytes = 0;
      asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(row.x), "r"(row.y), "r"(selectors));
      return bytes;
    };
    const uint32_t magnitudes = word & 0x77777777U;
    first = look_up(magnitudes) | (word & 0x80808080U);
    // A dot product stands in for the shift by 16, as the logic unit is the busy one.
    second = look_up(__dp2a_lo(magnitudes, 0x0100U, 0U)) | ((word << 4) & 0x80808080U);
  }

  struct Codes {
    uint32_t scales;
    uint4 words[2];
    uint2 rows[2][2];  // of the table, for each half and feature

    __device__ __forceinline__ void fetch(const Tile& tile, const Table& table, int half) {
      const int thread = threadIdx.x % kWarpgroupThreads;
      if (half == 0) scales = *reinterpret_cast<const uint32_t*>(tile.scales[thread]);
      words[half] = tile.codes[half][thread];
      rows[half][0] = table.find(scales, 2 * half);
      rows[half][1] = table.find(scales, 2 * half + 1);
    }

    __device__ __forceinline__ void widen(int half, uint32_t* a) const {
      widen_word(words[half].x, rows[half][0], a[0], a[2]);
      widen_word(words[half].z, rows[half][1], a[1], a[3]);
      widen_word(words[half].y, rows[half][0], a[4], a[6]);
      widen_word(words[half].w, rows[half][1], a[5], a[7]);
    }
  };

  template <int kTokens>
  static __device__ __forceinline__ void product(float (&sums)[kTokens / 2], const uint32_t* a,
                                                 uint64_t b, bool add) {
    Wgmma<kTokens>::e4m3(sums, a, b, add);
  }
};

}  // namespace minite::cuda
