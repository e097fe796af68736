// Picks a Hopper GEMM for a shape. The choice changes the time and never the bits.
#pragma once

#include "kernels/cuda/families.h"
#include "kernels/cuda/hopper/entries.h"
#include "kernels/cuda/hopper/expert_gemm.cuh"
#include "kernels/cuda/hopper/split_gemm.cuh"
#include "kernels/cuda/hopper/tiled_gemm.cuh"

namespace minite::cuda {

// The time of a tiled GEMM, in tokens: rounds of tiles, each with a fixed cost beside its width.
template <int kTokens>
int tiled_cost(const GemmArgs& args) {
  return ceil_div(BandOrder<kTokens>(args).most_tiles(), multiprocessors() / 2) * (kTokens + 32);
}

template <typename Weights>
void many_tokens(const GemmArgs& args, const Segments& segments, Stream stream) {
  constexpr bool kWidestSegmented = sizeof(typename Weights::Partial) == 4;
  const int cost_128 = tiled_cost<128>(args);
  const int cost_192 = tiled_cost<192>(args);
  if (tiled_cost<256>(args) <= std::min(cost_128, cost_192)) {
    if (segments.count == 1) return tiled_gemm<Weights, false>(args, BandOrder<256>(args), stream);
    if constexpr (kWidestSegmented)
      return tiled_gemm<Weights, true>(args, BandOrder<256>(args), stream);
  }
  const auto run = [&](auto order) {
    segments.count == 1 ? tiled_gemm<Weights, false>(args, order, stream)
                        : tiled_gemm<Weights, true>(args, order, stream);
  };
  cost_192 <= cost_128 ? run(BandOrder<192>(args)) : run(BandOrder<128>(args));
}

template <typename Weights, int kTokens>
void few_tokens(const GemmArgs& args, const Segments& segments, Stream stream) {
  const int64_t blocks =
      ceil_div(args.n, 2 * kWarpgroupFeatures) * segments.count * ceil_div(args.rows, kTokens);
  constexpr int kMost = 200 * 1024;
  if (blocks > multiprocessors() && segments.count == 1)
    return split_gemm<Weights, kTokens, 3>(args, kMost, stream);
  // The rest of the shared memory lets attention load its keys beside this kernel.
  constexpr int kLess = (kTokens > 16 ? 170 : 120) * 1024;
  split_gemm<Weights, kTokens, 2>(args, Weights::kPacked && kTokens <= 64 ? kLess : kMost, stream);
}

template <typename Weights>
void dispatch_gemm(const GemmArgs& args, Stream stream) {
  const Segments segments(args.n, Weights(args, 1));
  if (args.n % 4 != 0) return split_gemm<Weights, 64, 2, false>(args, 200 * 1024, stream);
  if (args.rows <= 8) return few_tokens<Weights, 8>(args, segments, stream);
  if (args.rows <= 16) return few_tokens<Weights, 16>(args, segments, stream);
  if (args.rows <= 32) return few_tokens<Weights, 32>(args, segments, stream);
  if (args.rows <= 64) return few_tokens<Weights, 64>(args, segments, stream);
  // Whole tiles must fill the card: half of it, or twice over if one row of blocks would do.
  const int enough = args.rows <= 128 ? multiprocessors() : multiprocessors() / 4;
  if (args.n % 8 == 0 && BandOrder<128>(args).most_tiles() >= enough) {
    return many_tokens<Weights>(args, segments, stream);
  }
  few_tokens<Weights, 128>(args, segments, stream);
}

// An expert's sum is one segment: there are tiles enough without cutting it.
template <typename Weights>
void dispatch_grouped_gemm(const GroupedGemmArgs& args, Stream stream) {
  if (args.gemm.n % 8 != 0) {
    throw std::invalid_argument(
        "the hopper back end needs each expert's output features to be a multiple of 8, got " +
        std::to_string(args.gemm.n) + "; choose backend=tensor_core");
  }
  const int64_t mean_rows = args.gemm.rows / args.num_experts;
  if (mean_rows <= 8) return expert_gemm<Weights>(args, stream);
  const int64_t row_bytes = Weights::operand_columns(args.gemm.k) * Weights::kElementBytes;
  const GemmArgs gathered = gather_operand(args, row_bytes, stream).gemm;
  if (mean_rows <= 24) return tiled_gemm<Weights, false>(gathered, ExpertOrder<32>(args), stream);
  if (mean_rows <= 128) return tiled_gemm<Weights, false>(gathered, ExpertOrder<128>(args), stream);
  tiled_gemm<Weights, false>(gathered, ExpertOrder<256>(args), stream);
}

}  // namespace minite::cuda
