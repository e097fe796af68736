// Picks a Hopper GEMM for a shape. The choice changes the time and never the bits.
#pragma once

#include "kernels/cuda/hopper/split_gemm.cuh"
#include "kernels/cuda/hopper/tiled_gemm.cuh"

namespace minite::cuda {

// The time of a tiled GEMM, in tokens: rounds of tiles, each with a fixed cost beside its width.
inline int64_t tiled_cost(const GemmArgs& args, int tile_tokens) {
  const int64_t tiles = ceil_div(args.rows, tile_tokens) * ceil_div(args.n, 4 * kWarpgroupFeatures);
  return ceil_div(tiles, multiprocessors() / 2) * (tile_tokens + 32);
}

template <typename Weights>
void dispatch_gemm(const GemmArgs& args, Stream stream) {
  const int small = TUNE("BUDGET", 48) * 1024;
  const int large = TUNE("BUDGET", 104) * 1024;
  Segments segments(args.n, static_cast<int>(ceil_div(args.k, Weights::kStepElements)));
  TUNE_SEGMENTS
  switch (TUNE("KERNEL", 0)) {
    case 81:
      return split_gemm<Weights, 8, 1>(args, small, stream);
    case 82:
      return split_gemm<Weights, 8, 2>(args, small, stream);
    case 321:
      return split_gemm<Weights, 32, 1>(args, small, stream);
    case 322:
      return split_gemm<Weights, 32, 2>(args, small, stream);
    case 641:
      return split_gemm<Weights, 64, 1>(args, small, stream);
    case 642:
      return split_gemm<Weights, 64, 2>(args, small, stream);
    case 1282:
      return split_gemm<Weights, 128, 2>(args, large, stream);
    case 128:
      return tiled_gemm<Weights, 128, true>(args, stream);
    case 160:
      return tiled_gemm<Weights, 160, true>(args, stream);
    case 192:
      return tiled_gemm<Weights, 192, true>(args, stream);
    case 256:
      return tiled_gemm<Weights, 256, false>(args, stream);
  }
  if (args.rows <= 8) return split_gemm<Weights, 8, 1>(args, small, stream);
  if (args.rows <= 16) return split_gemm<Weights, 16, 1>(args, small, stream);
  if (args.rows <= 32) return split_gemm<Weights, 32, 1>(args, small, stream);
  if (args.rows <= 64) return split_gemm<Weights, 64, 2>(args, large, stream);
  if (args.rows <= 256 || args.n % 8 != 0) return split_gemm<Weights, 128, 2>(args, large, stream);

  const int64_t cost_128 = tiled_cost(args, 128);
  const int64_t cost_160 = tiled_cost(args, 160);
  const int64_t cost_192 = tiled_cost(args, 192);
  const int64_t least = std::min({cost_128, cost_160, cost_192});
  if (segments.count == 1 && tiled_cost(args, 256) <= least) {
    return tiled_gemm<Weights, 256, false>(args, stream);
  }
  if (cost_192 == least) return tiled_gemm<Weights, 192, true>(args, stream);
  if (cost_160 == least) return tiled_gemm<Weights, 160, true>(args, stream);
  tiled_gemm<Weights, 128, true>(args, stream);
}

// Instantiated in files of their own, which compile side by side.
void packed_gemm(const GemmArgs& args, Stream stream);
void dense_gemm(const GemmArgs& args, Stream stream);

}  // namespace minite::cuda
