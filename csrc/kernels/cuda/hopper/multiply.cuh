// Starts the products of one stage. 4-bit weights widen in registers on their way to the tensor
// cores: their `Codes` fetch a thread's share of half a step, and widen it to eight registers.
#pragma once

#include "kernels/cuda/hopper/operands.cuh"

namespace minite::cuda {

// Widens kHalves halves of a step, from `first` on, and starts their products as one group.
template <typename Weights, int kTokens, int kHalves>
__device__ __forceinline__ void multiply_halves(float (&sums)[kTokens / 2],
                                                const typename Weights::Codes& codes, int first,
                                                uint64_t b, bool add) {
  uint32_t a[8 * kHalves];
#pragma unroll
  for (int i = 0; i < kHalves; ++i) codes.widen(first + i, a + 8 * i);
  pin(a);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < 2 * kHalves; ++i)
    Weights::template product<kTokens>(sums, a + 4 * i, b + 4 * first + 2 * i, add || i > 0);
  wgmma_commit();
}

// Starts kSteps steps, one or an even number, and calls `previous_done` once those before them no
// longer read their stage. `b` describes the first step's tokens. Each group of products widens
// while the one before it multiplies.
template <typename Weights, int kTokens, int kSteps = 1, typename Done>
__device__ __forceinline__ void multiply_steps(float (&sums)[kTokens / 2],
                                               const typename Weights::Tile* tiles,
                                               const typename Weights::Table& table, uint64_t b,
                                               bool add, Done previous_done) {
  if constexpr (!requires { typename Weights::Codes; }) {
    static_assert(kSteps == 1);
    Weights::template multiply<kTokens>(sums, *tiles, b, add);
    wgmma_wait<1>();
    previous_done();
  } else if constexpr (kSteps == 1) {
    typename Weights::Codes codes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes.fetch(*tiles, table, half);
      wgmma_wait<1>();
      if (half == 1) previous_done();
      multiply_halves<Weights, kTokens, 1>(sums, codes, half, b, add || half > 0);
    }
  } else {
    constexpr int kAhead = kTokens <= 32 ? kSteps : 1;  // wide sums leave no registers for more
    typename Weights::Codes codes[kSteps];
    const auto fetch = [&](int step) {
      codes[step].fetch(tiles[step], table, 0);
      codes[step].fetch(tiles[step], table, 1);
    };
#pragma unroll
    for (int step = 0; step < kAhead; ++step) fetch(step);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma_wait<1>();
      if (step == 1) previous_done();
      multiply_halves<Weights, kTokens, 2>(
          sums, codes[step], 0, b + step * kTokens * kTileRowBytes / 16, add || step > 0);
      if (step + kAhead < kSteps) fetch(step + kAhead);
    }
  }
}

}  // namespace minite::cuda
