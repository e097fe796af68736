// The GEMM for many tokens, where the tensor cores take the time, and for experts.
//
// Blocks persist and walk whole tiles, segment by segment. The two blocks of a cluster take
// neighbouring features of the same tokens, and each loads half of the tokens for both.
#pragma once

#include <type_traits>

#include "kernels/cuda/hopper/multiply.cuh"
#include "kernels/cuda/hopper/tile_order.cuh"

namespace minite::cuda {

// The same products as two instructions of half the width. The assembler refuses the widest in a
// kernel whose threads start with 128 registers.
template <typename Weights>
struct InHalves : Weights {
  template <int kTokens>
  static __device__ __forceinline__ void product(float (&sums)[kTokens / 2], const uint32_t* a,
                                                 uint64_t b, bool add) {
    auto& halves = reinterpret_cast<float(&)[2][kTokens / 4]>(sums);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      Weights::template product<kTokens / 2>(halves[i], a, b + i * kTokens / 2 * kTileRowBytes / 16,
                                             add);
  }
};

// kSegmented keeps a second set of sums, which limits a tile of BF16 weights to 192 tokens.
template <typename Weights, typename Order, bool kSegmented>
struct TiledGemm {
  static constexpr int kTokens = Order::kTokens;
  static constexpr bool kFew = kTokens <= 32;
  static constexpr int kNarrowTokens = Order::kNarrowTokens;
  static constexpr int kWarpgroups = Order::kWarpgroups;  // that multiply
  // With few tokens, widening the weights takes the time, and needs more warps to hide its waits.
  static constexpr int kResident = kFew && Weights::kPacked ? 2 : 1;
  static constexpr int kThreads =
      kWarpgroups * kWarpgroupThreads + (kResident == 1 ? kWarpgroupThreads : 32);
  static constexpr int kLoadingRegisters = Order::kShares ? 32 : 40;
  static constexpr int kSharingRegisters = 112;
  static constexpr int kTokenBytes = kTokens * kTileRowBytes;
  static constexpr int kWeightBytes = kWarpgroups * sizeof(typename Weights::Tile);
  static constexpr int kStages = (kWarpgroups == 2 ? 192
                                  : Order::kShares ? 184
                                                   : 174) *
                                 1024 / kResident / (kTokenBytes + kWeightBytes);
  // The next kernel starts while the last tile is stored, where a register is left to tell which
  // tile that is.
  static constexpr bool kReleasesLate = !Order::kRagged && !(kSegmented && kTokens == 256);
  static constexpr bool kScaledTokens = Weights::kElementBytes == 1;
  static constexpr int kStoreTokens = 32;
  static constexpr int kStoreBuffers = Order::kShares ? 3 : 4 / kResident;

  struct Memory {
    uint8_t tokens[kStages][kTokenBytes];
    uint8_t out[kWarpgroups][kStoreBuffers][kStoreTokens * kTileRowBytes];
    typename Weights::Tile weights[kStages][kWarpgroups];
    // The tokens', then the features'.
    alignas(8) float multipliers[kWarpgroups][kTokens + kWarpgroupFeatures];
    Barrier full[kStages];
    Barrier empty[kStages];
    typename Weights::Table table;
  };

  struct Params {
    CUtensorMap tokens;
    CUtensorMap halved_tokens;
    CUtensorMap out;
    Weights weights;
    GemmArgs args;
    Segments segments;
    Order order;
    Reuse reuse;  // of the weights
  };

  const Params& params;
  Memory& memory;

  __device__ void load() const {
    const int half = blockIdx.x % 2;
    RingPosition ring;
    Order order = params.order;
    for (OutputTile tile; order.next(tile);) {
      const bool halved = Order::kHalves && tile.tokens < kTokens;
      const int tokens = halved ? kNarrowTokens : kTokens;
      const int first = half * tokens / 2;
#pragma unroll 1
      for (int step = 0; threadIdx.x % 32 == 0 && step < params.segments.steps;
           ++step, ring.advance(kStages)) {
        Barrier& full = memory.full[ring.stage];
        memory.empty[ring.stage].wait(ring.phase ^ 1);
        full.arrive_expecting(tokens * kTileRowBytes + kWeightBytes);
#pragma unroll
        for (int i = 0; i < kWarpgroups; ++i) {
          params.weights.load(memory.weights[ring.stage][i], tile.expert,
                              Order::feature_tile(tile, i), step, full, params.reuse);
        }
        if (!Order::kRagged && step == 0) wait_for_inputs();
        load_tile_for_pair(memory.tokens[ring.stage] + first * kTileRowBytes,
                           halved ? params.halved_tokens : params.tokens, tile.first_token + first,
                           step * Weights::kStepElements, full);
      }
    }
  }

  // Starts copying a tile's multipliers, which would not fit in registers beside the sums.
  __device__ void fetch_multipliers(int warpgroup, const OutputTile& tile,
                                    int first_feature) const {
    const GemmArgs& args = params.args;
    if (args.weight_multipliers == nullptr) return;
#pragma unroll
    for (int i = threadIdx.x % kWarpgroupThreads; i < kTokens + kWarpgroupFeatures;
         i += kWarpgroupThreads) {
      const float* source =
          i < kTokens ? args.x.multipliers + min(int64_t{tile.first_token + i}, args.rows - 1)
                      : args.weight_multipliers + tile.expert * args.n +
                            min(int64_t{first_feature + i - kTokens}, args.n - 1);
      if (kScaledTokens || i >= kTokens) copy_word(&memory.multipliers[warpgroup][i], source);
    }
  }

  template <int kSums>
  __device__ void sum_segment(float (&sums)[kSums], int steps, int warpgroup,
                              RingPosition& ring) const {
    using Products =
        std::conditional_t<(kWarpgroups == 3 && kSums > 96), InHalves<Weights>, Weights>;
    const bool shared = Order::kShares && 2 * kSums < kTokens;
    const int skipped_bytes = shared ? blockIdx.x % 2 * kTokenBytes / 2 : 0;
    int previous = 0;
    const auto release = [&](bool wanted) {
      memory.empty[previous].arrive_as_warp_in_pair(wanted);
    };
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance(kStages)) {
      memory.full[ring.stage].wait(ring.phase);
      multiply_steps<Products, 2 * kSums>(
          sums, &memory.weights[ring.stage][warpgroup], memory.table,
          tile_descriptor(memory.tokens[ring.stage] + skipped_bytes), step > 0,
          [&] { release(step > 0); });
      previous = ring.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    release(true);
  }

  template <int kSums>
  __device__ void add_segments(float (&sums)[kSums], int warpgroup, RingPosition& ring) const {
    using Partial = typename Weights::Partial;
    const Segments& segments = params.segments;
    Partial totals[kSums / 2];
#pragma unroll
    for (Partial& total : totals) total = Partial::of(-0.0F, -0.0F);  // x + -0 is x for every x
#pragma unroll 1
    for (int segment = 0; segment < segments.count; ++segment) {
      sum_segment(sums, segments.start(segment + 1) - segments.start(segment), warpgroup, ring);
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) totals[i].add(Partial::of(sums[2 * i], sums[2 * i + 1]));
    }
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const float2 pair = totals[i].value();
      sums[2 * i] = pair.x;
      sums[2 * i + 1] = pair.y;
    }
  }

  // The copy engine would write a whole piece, and so into the next expert's rows.
  __device__ void store_rows(const uint8_t* piece, int rows, int first_token,
                             int first_feature) const {
    const GemmArgs& args = params.args;
    const int eighth = threadIdx.x % 8;
    const int feature = first_feature + 8 * eighth;
#pragma unroll 1
    for (int row = threadIdx.x % kWarpgroupThreads / 8; row < rows && feature < args.n;
         row += kWarpgroupThreads / 8) {
      *reinterpret_cast<uint4*>(args.out + (first_token + row) * args.n + feature) =
          reinterpret_cast<const uint4*>(piece + row * kTileRowBytes)[eighth ^ (row % 8)];
    }
  }

  // Transposes the sums into [token, feature] pieces and hands each to the copy engine.
  template <int kSums>
  __device__ void store(const float (&sums)[kSums], int warpgroup, const OutputTile& tile,
                        int first_feature, int& buffer) const {
    const GemmArgs& args = params.args;
    const int thread = threadIdx.x % kWarpgroupThreads;
    const int lane = thread % 32;
    const float* multipliers = memory.multipliers[warpgroup];
    asm volatile("cp.async.wait_all;" ::: "memory");
    named_sync(1 + warpgroup, kWarpgroupThreads);

    float weight_multipliers[2];
    float biases[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int feature = thread / 32 * 16 + lane / 4 + 8 * i;
      weight_multipliers[i] = Weights::kScaled ? multipliers[kTokens + feature] : 1.0F;
      biases[i] =
          args.bias ? to_float(args.bias[min(int64_t{first_feature + feature}, args.n - 1)]) : 0.0F;
    }
    const int row = lane % 8 + lane / 16 * 8;
    const int offset = row * kTileRowBytes + ((thread / 32 * 2 + lane / 8 % 2) ^ (lane % 8)) * 16;

#pragma unroll
    for (int piece = 0; piece < 2 * kSums; piece += kStoreTokens) {
      if (Order::kRagged && piece >= tile.tokens) break;
      uint8_t* out = memory.out[warpgroup][buffer];
      buffer = (buffer + 1) % kStoreBuffers;
#pragma unroll
      for (int token = piece; token < min(piece + kStoreTokens, 2 * kSums); token += 16) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 scale =
              kScaledTokens
                  ? *reinterpret_cast<const float2*>(multipliers + token + i / 2 * 8 + lane % 4 * 2)
                  : float2{1.0F, 1.0F};
          const float* sum = sums + token / 2 + 2 * i;
          pairs[i] =
              pack_bf16(finish<Weights>(sum[0], scale.x, weight_multipliers[i % 2], biases[i % 2]),
                        finish<Weights>(sum[1], scale.y, weight_multipliers[i % 2], biases[i % 2]));
        }
        asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         shared_address(out + (token - piece) * kTileRowBytes + offset)),
                     "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                     : "memory");
      }
      fence_async_copies();
      // Waiting before the barrier tells every thread that the next buffer is free too.
      if (thread == 0) wait_for_stores<kStoreBuffers - 2>();
      named_sync(1 + warpgroup, kWarpgroupThreads);
      if (Order::kRagged && tile.tokens - piece < kStoreTokens) {
        store_rows(out, tile.tokens - piece, tile.first_token + piece, first_feature);
      } else if (thread == 0) {
        store_tile(out, params.out, tile.first_token + piece, first_feature);
      }
      if (thread == 0) commit_stores();
    }
  }

  template <int kWidth>
  __device__ void run_tile(int warpgroup, const OutputTile& tile, bool last, RingPosition& ring,
                           int& buffer) const {
    const int first_feature = Order::feature_tile(tile, warpgroup) * kWarpgroupFeatures;
    fetch_multipliers(warpgroup, tile, first_feature);
    float sums[kWidth / 2];
    claim<Order::kHalves || Order::kShares>(sums);
    if constexpr (kSegmented) {
      add_segments(sums, warpgroup, ring);
    } else {
      sum_segment(sums, params.segments.steps, warpgroup, ring);
    }
    if (kReleasesLate && last) release_dependents();
    store(sums, warpgroup, tile, first_feature, buffer);
  }

  // kShared is for a warpgroup that shares its features with the other block's.
  template <bool kShared>
  __device__ void multiply(int warpgroup) const {
    cluster_wait();
    wait_for_inputs();
    RingPosition ring;
    int buffer = 0;
    Order order = params.order;
    for (OutputTile tile; order.next(tile);) {
      bool last = false;
      if constexpr (kReleasesLate) last = order.done();
      if constexpr (kShared) tile.first_token += blockIdx.x % 2 * kTokens / 2;
      if constexpr (kNarrowTokens < kTokens) {
        if (tile.tokens <= kNarrowTokens) {
          run_tile<kNarrowTokens>(warpgroup, tile, last, ring, buffer);
          continue;
        }
      }
      run_tile<kShared ? kTokens / 2 : kTokens>(warpgroup, tile, last, ring, buffer);
    }
    wait_for_stores<0>();
    cluster_sync();  // keeps the peer alive until this block's last arrival has landed there
  }

  __device__ void run() const {
    const int thread = threadIdx.x;
    if (thread < kStages) {
      memory.full[thread].init(1);
      memory.empty[thread].init(2 * kWarpgroups * kWarpgroupThreads / 32);
      publish_barriers();
    }
    if (!Order::kRagged && thread == kWarpgroups * kWarpgroupThreads) {
      prefetch_map(params.tokens);
      prefetch_map(params.out);
    }
    memory.table.fill(thread);
    __syncthreads();
    cluster_arrive();
    if (Order::kRagged) wait_for_inputs();  // its tiles follow from them
    if (kFew) release_dependents();
    const int warpgroup = uniform_index<kWarpgroupThreads>();
    if (warpgroup == kWarpgroups) {
      if (kResident == 1) keep_few_registers<kLoadingRegisters>();
      cluster_wait();
      if (thread % kWarpgroupThreads < 32) load();
      __syncwarp();
      cluster_sync();
    } else if constexpr (!Order::kShares) {
      if (kResident == 1) take_many_registers<kLoadingRegisters, kWarpgroups>();
      multiply<false>(warpgroup);
    } else if (warpgroup == kWarpgroups - 1) {
      keep_few_registers<kSharingRegisters>();
      multiply<true>(warpgroup);
    } else {
      take_registers<(4 * even_registers(3) - kLoadingRegisters - kSharingRegisters) / 2>();
      multiply<false>(warpgroup);
    }
  }
};

template <typename Gemm>
__global__ void __launch_bounds__(Gemm::kThreads, Gemm::kResident)
    tiled_gemm_kernel(const __grid_constant__ typename Gemm::Params params) {
  Gemm{params, block_memory<typename Gemm::Memory>()}.run();
}

// Needs n to be a multiple of 8.
template <typename Weights, bool kSegmented, typename Order>
void tiled_gemm(const GemmArgs& args, const Order& order, Stream stream) {
  using Gemm = TiledGemm<Weights, Order, kSegmented>;
  static_assert((sizeof(typename Gemm::Memory) + 1024) * Gemm::kResident <= 228 * 1024);
  const Weights weights(args, order.experts);
  const typename Gemm::Params params{
      token_map<Weights>(args, Order::kTokens / 2),
      Order::kHalves ? token_map<Weights>(args, Order::kNarrowTokens / 2) : CUtensorMap{},
      tile_map(args.out, 2, args.rows, args.n, Gemm::kStoreTokens),
      weights,
      args,
      Segments(args.n, weights),
      order,
      Gemm::kFew || args.rows <= Order::kTokens ? Reuse::kNone : Reuse::kLikely};
  const int pairs = std::min(order.most_tiles(), Gemm::kResident * multiprocessors() / 2);
  const LaunchShape shape{.grid = dim3(2 * pairs),
                          .block = Gemm::kThreads,
                          .shared_bytes = sizeof(typename Gemm::Memory),
                          .cluster = 2,
                          .overlap = true};
  launch("tiled_gemm", tiled_gemm_kernel<Gemm>, shape, stream, params);
}

}  // namespace minite::cuda
