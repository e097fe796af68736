// The grouped GEMM for experts with a few tokens each, where reading the weights takes the time.
//
// Blocks persist. One warp streams the weights of the block's tiles, and another their tokens, row
// by row from where they lie. So nothing is gathered first.
#pragma once

#include "kernels/cuda/hopper/multiply.cuh"
#include "kernels/cuda/hopper/tile_order.cuh"

namespace minite::cuda {

template <typename Weights>
struct ExpertGemm {
  static constexpr int kTokens = 16;
  using Order = ExpertOrder<kTokens>;
  static constexpr int kResident = 2;  // widening weights needs this many warps to hide its waits
  static constexpr int kFeatures = 2 * kWarpgroupFeatures;
  static constexpr int kMultipliers = 2 * kWarpgroupThreads;
  static constexpr int kThreads = kMultipliers + 64;
  static constexpr int kTokenBytes = kTokens * kTileRowBytes;
  static constexpr bool kScaledTokens = Weights::kElementBytes == 1;

  // It travels with a tile's first stage. A job without tokens is the last.
  struct alignas(16) Job {
    float weight_multipliers[kFeatures];
    int rows[kTokens];  // of the operand
    OutputTile tile;
  };

  using Tiles = typename Weights::Tile[2];
  static constexpr int kStages = 108 * 1024 / (kTokenBytes + sizeof(Tiles) + sizeof(Job));

  struct Memory {
    uint8_t tokens[kStages][kTokenBytes];
    Tiles weights[kStages];
    Job jobs[kStages];
    Barrier full[kStages];
    Barrier reached[kStages];  // by all multiplying warps, which frees the stage before
    typename Weights::Table table;
  };

  struct Params {
    CUtensorMap tokens;
    Weights weights;
    GemmArgs args;
    const int32_t* sources;
    Order order;
    int warm_steps;
  };

  const Params& params;
  Memory& memory;
  const int lane = threadIdx.x % 32;
  const int warp = uniform_index<32>();

  // Waits until the ring's stage is free, and moves on.
  __device__ int take_stage(RingPosition& ring) const {
    const int stage = ring.stage;
    ring.advance(kStages);
    memory.reached[ring.stage].wait(ring.phase ^ 1);
    return stage;
  }

  // Memory idles while the kernels before this one run, so the start of every tile goes to the L2
  // cache. Whole tiles would gain little: memory would idle again while they are read from there.
  __device__ void warm_cache() const {
    const int feature_tiles = static_cast<int>(ceil_div(params.args.n, kWarpgroupFeatures));
    for (int i = lane * gridDim.x + blockIdx.x; i < params.order.experts * feature_tiles;
         i += 32 * gridDim.x) {
      for (int step = 0; step < params.warm_steps; ++step)
        params.weights.prefetch(i / feature_tiles, i % feature_tiles, step);
    }
  }

  __device__ void load_weights() const {
    const GemmArgs& args = params.args;
    warm_cache();
    wait_for_inputs();
    RingPosition ring;
    Order order = params.order;
    for (OutputTile tile; order.next(tile);) {
      const int first = tile.feature_tile * kWarpgroupFeatures;
      const int features = Weights::kScaled ? min(static_cast<int>(args.n) - first, kFeatures) : 0;
#pragma unroll 1
      for (int step = 0; lane == 0 && step < params.weights.steps; ++step) {
        const int stage = take_stage(ring);
        Barrier& full = memory.full[stage];
        const int extra = step == 0 ? max(features, 0) * sizeof(float) : 0;
        full.arrive_expecting(sizeof(Tiles) + extra);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          params.weights.load(memory.weights[stage][i], tile.expert, tile.feature_tile + i, step,
                              full, Reuse::kNone);
        }
        if (extra == 0) continue;
        load_bytes(memory.jobs[stage].weight_multipliers,
                   args.weight_multipliers + tile.expert * args.n + first, extra, full,
                   Reuse::kNone);
      }
    }
    if (lane == 0) memory.full[take_stage(ring)].arrive();
  }

  // A lane for each token. Rows without one keep old bytes, which reach only their own sums.
  __device__ void load_tokens() const {
    if (lane == 0) prefetch_map(params.tokens);
    wait_for_inputs();
    RingPosition ring;
    Order order = params.order;
    for (OutputTile tile; order.next(tile);) {
      const bool has_token = lane < tile.tokens;
      int row = tile.first_token + min(lane, tile.tokens - 1);
      if (params.sources != nullptr) row = params.sources[row];
#pragma unroll 1
      for (int step = 0; lane < kTokens && step < params.weights.steps; ++step) {
        const int stage = take_stage(ring);
        Barrier& full = memory.full[stage];
        if (step == 0) memory.jobs[stage].rows[lane] = row;
        if (step == 0 && lane == 0) memory.jobs[stage].tile = tile;
        full.arrive_expecting(has_token ? kTileRowBytes : 0);
        if (has_token) {
          load_tile(memory.tokens[stage] + lane * kTileRowBytes, params.tokens, row,
                    step * Weights::kStepElements, full);
        }
      }
    }
    if (lane >= kTokens) return;
    const int stage = take_stage(ring);
    if (lane == 0) memory.jobs[stage].tile.tokens = 0;
    memory.full[stage].arrive();
  }

  __device__ void run_tile(const Job& job, RingPosition& ring) const {
    const OutputTile tile = job.tile;
    const int own_feature = 16 * warp + lane / 4;
    float weight_multipliers[2];
    float token_multipliers[kTokens / 4];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      weight_multipliers[i] = Weights::kScaled ? job.weight_multipliers[own_feature + 8 * i] : 1.0F;
    const auto token = [&](int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; };
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i)
      token_multipliers[i] = kScaledTokens ? params.args.x.multipliers[job.rows[token(i)]] : 1.0F;

    float sums[kTokens / 2] = {};
    pin(sums);
    const uint64_t tokens = tile_descriptor(memory.tokens);
#pragma unroll 1
    for (int step = 0; step < params.weights.steps; ++step, ring.advance(kStages)) {
      memory.full[ring.stage].wait(ring.phase);
      multiply_steps<Weights, kTokens>(sums, &memory.weights[ring.stage][warp / 4], memory.table,
                                       advance_descriptor(tokens, ring.stage * kTokenBytes), true,
                                       [&] { memory.reached[ring.stage].arrive_as_warp(); });
    }
    wgmma_wait<0>();
    pin(sums);

    const int64_t n = params.args.n;
    const int feature = tile.feature_tile * kWarpgroupFeatures + own_feature;
    Bf16* out = params.args.out + tile.first_token * n + feature;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int own = i / 4 * 2 + i % 2;
      const int lower = i / 2 % 2;
      if (token(own) >= tile.tokens || feature + 8 * lower >= n) continue;
      const float value =
          finish<Weights>(sums[i], token_multipliers[own], weight_multipliers[lower], 0.0F);
      out[token(own) * n + 8 * lower] = {static_cast<uint16_t>(pack_bf16(value, 0.0F))};
    }
  }

  __device__ void run() const {
    const int thread = threadIdx.x;
    release_dependents();
    if (thread < kStages) {
      memory.full[thread].init(1 + kTokens);
      memory.reached[thread].init(kMultipliers / 32);
      publish_barriers();
    }
    memory.table.fill(thread);
    __syncthreads();
    if (warp == kMultipliers / 32) return load_weights();
    if (warp > kMultipliers / 32) return load_tokens();
    for (RingPosition ring;;) {
      memory.full[ring.stage].wait(ring.phase);
      if (memory.jobs[ring.stage].tile.tokens == 0) return;
      run_tile(memory.jobs[ring.stage], ring);
    }
  }
};

template <typename Gemm>
__global__ void __maxnreg__(72)
    expert_gemm_kernel(const __grid_constant__ typename Gemm::Params params) {
  Gemm{params, block_memory<typename Gemm::Memory>()}.run();
}

// Needs n to be a multiple of 8.
template <typename Weights>
void expert_gemm(const GroupedGemmArgs& args, Stream stream) {
  using Gemm = ExpertGemm<Weights>;
  const Weights weights(args.gemm, args.num_experts);
  const typename Gemm::Order order(args);
  GemmArgs tokens = args.gemm;
  if (args.sources != nullptr) tokens.rows = args.tokens;
  // Nobody knows yet which experts are needed, so warming pays only if most are.
  constexpr int64_t kWarmBytes = 26 << 20;  // about half the cache
  const int64_t step_bytes =
      args.num_experts * ceil_div(args.gemm.n, kWarpgroupFeatures) * sizeof(typename Weights::Tile);
  const int64_t warm_steps = args.gemm.rows < args.num_experts ? 0 : kWarmBytes / step_bytes;
  const typename Gemm::Params params{
      token_map<Weights>(tokens, 1),
      weights,
      args.gemm,
      args.sources,
      order,
      static_cast<int>(std::min<int64_t>(warm_steps, weights.steps))};
  const int pairs = std::min(order.most_tiles(), Gemm::kResident * multiprocessors() / 2);
  const LaunchShape shape{.grid = dim3(2 * pairs),
                          .block = Gemm::kThreads,
                          .shared_bytes = sizeof(typename Gemm::Memory),
                          .overlap = true};
  launch("expert_gemm", expert_gemm_kernel<Gemm>, shape, stream, params);
}

}  // namespace minite::cuda
