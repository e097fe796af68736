// NVFP4 weights of any rule stay 4-bit in memory, and widen to BF16 in registers.
#pragma once

#include "kernels/cuda/hopper/operands.cuh"
#include "kernels/cuda/widen_nvfp4.cuh"

namespace minite::cuda {

// 64 features by one step of four blocks.
struct Bf16Tile {
  // A word for each block. Its pair i is register i of the instruction's operand.
  uint4 codes[kWarpgroupThreads];
  // For four lanes: each two blocks' scales of the upper feature, then of the lower.
  uint8_t scales[kWarpgroupThreads / 4][8];

  // As Fp8Tile::convert().
  template <bool kPack>
  __device__ void convert(const PackArgs& args, int64_t feature, int step) {
    const int thread = threadIdx.x;
    const int64_t blocks = args.k / kBlockSize;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t& packed = reinterpret_cast<uint32_t*>(codes + thread)[j];
      uint32_t word = kPack ? 0 : packed;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool inside = feature + i % 2 * 8 < args.n && 4 * step + j < blocks;
        const int64_t index = (feature + i % 2 * 8) * blocks + 4 * step + j;
        uint8_t* pair = args.codes + 8 * index + i / 2 * 4 + thread % 4;
        uint8_t& scale = scales[thread / 4][j / 2 * 4 + i % 2 * 2 + j % 2];
        const bool moves_scale = i < 2 && thread % 4 == 0;
        if constexpr (kPack) {
          if (inside) word |= place_code(*pair % 16, i) | place_code(*pair / 16, i) << 16;
          if (moves_scale) scale = inside ? args.block_scales[index] : 0;
        } else if (inside) {
          *pair = take_code(word, i) | take_code(word >> 16, i) << 4;
          if (moves_scale) args.block_scales[index] = scale;
        }
      }
      if constexpr (kPack) packed = word;
    }
  }
};

struct Bf16Weights : StoredTiles<Bf16Tile, kTileRowBytes / 2> {
  using StoredTiles::StoredTiles;
  using Tile = Bf16Tile;
  using Partial = FloatPair;
  using Table = NoTable;

  static constexpr float kSumFactor = kWidenedFactor;
  static constexpr int kElementBytes = 2;
  static constexpr int kStepElements = kTileRowBytes / 2;
  static constexpr int kLongestSum = 1 << 20;

  static int64_t operand_columns(int64_t k) { return k; }

  // An E4M3 byte in BF16's fields is scale * 2^-120, a subnormal one too.
  static __device__ __forceinline__ void widen_word(uint32_t word, uint32_t scale_fields,
                                                    uint32_t* a) {
    constexpr uint32_t kLift = 0x7B007B00U;  // 2^119
    const uint32_t lifted = multiply_bf16(multiply_bf16(scale_fields & 0x07F007F0U, kLift), kLift);
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = widen_nvfp4(word, i, twice_bf16(lifted, i % 2));
  }

  struct Codes {
    uint4 words;
    uint2 scales;

    __device__ __forceinline__ void fetch(const Tile& tile, const Table& /*table*/, int half) {
      if (half == 1) return;
      const int thread = threadIdx.x % kWarpgroupThreads;
      words = tile.codes[thread];
      scales = *reinterpret_cast<const uint2*>(tile.scales[thread / 4]);
    }

    __device__ __forceinline__ void widen(int half, uint32_t* a) const {
      const uint32_t bytes = half == 0 ? scales.x : scales.y;
      widen_word(half == 0 ? words.x : words.z, bytes << 4, a);
      widen_word(half == 0 ? words.y : words.w, bytes >> 4, a + 4);
    }
  };

  template <int kTokens>
  static __device__ __forceinline__ void product(float (&sums)[kTokens / 2], const uint32_t* a,
                                                 uint64_t b, bool add) {
    Wgmma<kTokens>::template bf16_registers<false>(sums, a, b, add);
  }
};

}  // namespace minite::cuda
