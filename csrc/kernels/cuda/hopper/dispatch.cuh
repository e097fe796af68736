// Picks a Hopper GEMM for a shape. The choice changes the time and never the bits.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/cuda/families.h"
#include "kernels/cuda/hopper/entries.h"
#include "kernels/cuda/hopper/expert_gemm.cuh"
#include "kernels/cuda/hopper/split_gemm.cuh"
#include "kernels/cuda/hopper/tiled_gemm.cuh"

namespace minite::cuda {

// FP8 products have more tiles to choose from. Those tiles have not been timed with BF16 products.
template <typename Weights>
inline constexpr bool kFp8Products = Weights::kElementBytes == 1;
template <typename Weights>
inline constexpr bool kWidensToFp8 = (Weights::kPacked && kFp8Products<Weights>);

// The time of a tiled GEMM: rounds of tiles, each with a fixed cost beside its width. A narrow tile
// of FP8 products is too short to hide the fetching of its weights, still less their widening.
template <typename Weights, typename Order>
int64_t tiled_cost(const Order& order) {
  const auto rounds = [pairs = multiprocessors() / 2](int64_t tiles, int tokens) {
    const int fetching = kFp8Products<Weights> ? tokens / 2 + (Weights::kPacked ? 112 : 96) : 0;
    return ceil_div(tiles, pairs) * std::max(tokens + 32, fetching) * Order::kFeatures;
  };
  const int64_t cost = rounds(order.whole_tiles, Order::kTokens) +
                       rounds(order.most_tiles() - order.whole_tiles, Order::kNarrowTokens);
  return Order::kHalves ? cost + cost / 32 : cost;  // a kernel of two widths is a little slower
}

// Of equal costs, the first wins.
template <typename Weights, bool kSegmented, typename... Orders>
void cheapest_tiled_gemm(const GemmArgs& args, Stream stream) {
  const std::array costs{tiled_cost<Weights>(Orders(args))...};
  auto before = std::min_element(costs.begin(), costs.end()) - costs.begin();
  ((before-- == 0 ? tiled_gemm<Weights, kSegmented>(args, Orders(args), stream) : void()), ...);
}

template <int kTokens>
using HalvedOrder = BandOrder<kTokens, LastRound::kHalved>;
template <int kTokens>
using TallOrder = BandOrder<kTokens, LastRound::kWhole, 6>;
template <int kTokens>
using SharingOrder = BandOrder<kTokens, LastRound::kWhole, 5>;

template <typename Weights, bool kSegmented>
void tiled_by_cost(const GemmArgs& args, Stream stream) {
  const auto among = [&]<typename... More>() {
    cheapest_tiled_gemm<Weights, kSegmented, BandOrder<256>, BandOrder<192>, BandOrder<128>,
                        More...>(args, stream);
  };
  if constexpr (kWidensToFp8<Weights> && kSegmented) {
    among.template operator()<BandOrder<160>, BandOrder<96>, HalvedOrder<192>, HalvedOrder<128>>();
  } else if constexpr (kWidensToFp8<Weights>) {
    among.template
    operator()<BandOrder<160>, TallOrder<160>, TallOrder<96>, HalvedOrder<256>, HalvedOrder<192>,
               HalvedOrder<128>, SharingOrder<256>, SharingOrder<192>>();
  } else if constexpr (kFp8Products<Weights> && kSegmented) {
    among.template operator()<HalvedOrder<128>>();
  } else if constexpr (kFp8Products<Weights>) {
    among.template operator()<HalvedOrder<128>, HalvedOrder<256>>();
  } else if constexpr (kSegmented) {  // two sets of FP32 sums leave no room for the widest
    cheapest_tiled_gemm<Weights, true, BandOrder<192>, BandOrder<128>>(args, stream);
  } else {
    among.template operator()<>();
  }
}

template <typename Weights>
void many_tokens(const GemmArgs& args, const Segments& segments, Stream stream) {
  segments.count == 1 ? tiled_by_cost<Weights, false>(args, stream)
                      : tiled_by_cost<Weights, true>(args, stream);
}

// Whether a split GEMM would have more blocks than can run at once.
inline bool overflows_card(const GemmArgs& args, const Segments& segments, int tile_tokens,
                           int warpgroups = 2) {
  return ceil_div(args.n, warpgroups * kWarpgroupFeatures) * segments.count *
             ceil_div(args.rows, tile_tokens) >
         multiprocessors();
}

// Calls `run.operator()<width>()` with the first width that holds the tokens, or else the last.
template <int kWidth, int... kWider, typename Run>
void with_width(int64_t tokens, Run run) {
  if constexpr (sizeof...(kWider) > 0) {
    if (tokens > kWidth) return with_width<kWider...>(tokens, run);
  }
  run.template operator()<kWidth>();
}

inline constexpr int kSplitMemory = 200 * 1024;
inline constexpr int kWholeMemory = 227 * 1024;

template <typename Weights, int kTokens>
void few_tokens(const GemmArgs& args, const Segments& segments, Stream stream) {
  if (segments.count == 1 && overflows_card(args, segments, kTokens))
    return split_gemm<Weights, kTokens, 3>(args, kSplitMemory, stream);
  // The rest of the shared memory is for the kernels that wait beside this one. With the fewest
  // tokens only attention needs it, which follows no GEMM that narrows its rows.
  constexpr int kLess = (kTokens > 16 ? 170 : 120) * 1024;
  constexpr bool kMayShare = kTokens <= 64 ? Weights::kPacked : kWidensToFp8<Weights>;
  const bool shares = kMayShare && (kTokens > 16 || args.n >= args.k);
  split_gemm<Weights, kTokens, 2>(args, shares ? kLess : kSplitMemory, stream);
}

// The tiles of 128 tokens from which a tiled GEMM wins. They must fill half of the card, or a
// little less if they can be halved, or fill it twice over if one row of blocks would do.
template <typename Weights>
int enough_tiles(int64_t rows) {
  return multiprocessors() / (rows <= 128 ? 1 : kFp8Products<Weights> && rows > 256 ? 5 : 4);
}

template <typename Weights>
void dispatch_gemm(const GemmArgs& args, Stream stream) {
  const Segments segments(args.n, Weights(args, 1));
  if (args.n % 4 != 0) return split_gemm<Weights, 64, 2, false>(args, kSplitMemory, stream);
  const auto few = [&]<int kTokens>() { few_tokens<Weights, kTokens>(args, segments, stream); };
  constexpr int kAbove32 = kWidensToFp8<Weights> ? 48 : 64;
  if (args.rows <= 64) return with_width<8, 16, 32, kAbove32, 64>(args.rows, few);
  const bool overflows = overflows_card(args, segments, 128);
  if constexpr (kWidensToFp8<Weights>) {
    // One wave of three warpgroups a block. Larger clusters would not all find room.
    if (overflows && args.rows <= 256 && segments.count <= 2 &&
        !overflows_card(args, segments, 128, 3)) {
      return with_width<80, 96, 112, 128>(
          ceil_div(args.rows, ceil_div(args.rows, 128)),
          [&]<int kTokens>() { split_gemm<Weights, kTokens, 3>(args, kSplitMemory, stream); });
    }
  }
  const bool can_tile = args.n % 8 == 0;
  if (can_tile && BandOrder<128>(args).most_tiles() >= enough_tiles<Weights>(args.rows)) {
    return many_tokens<Weights>(args, segments, stream);
  }
  if constexpr (kWidensToFp8<Weights>) {
    if (!overflows) return with_width<80, 96, 112, 128>(args.rows, few);
    if (args.rows <= 96 && can_tile && segments.count == 1) {
      return many_tokens<Weights>(args, segments, stream);
    }
  }
  if constexpr (kFp8Products<Weights>) {
    // One wave of wide tiles in place of two waves.
    if (overflows && args.rows <= 256 && !overflows_card(args, segments, 256)) {
      return args.rows <= 192 ? split_gemm<Weights, 192, 2>(args, kWholeMemory, stream)
                              : split_gemm<Weights, 256, 2>(args, kWholeMemory, stream);
    }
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
