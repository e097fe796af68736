// The GEMM for many tokens, where the tensor cores take the time.
//
// Blocks persist and walk whole tiles, segment by segment. The two blocks of a cluster take
// neighbouring features of the same tokens, and each loads half of the tokens for both.
#pragma once

#include "kernels/cuda/hopper/operands.cuh"

namespace minite::cuda {

// kSegmented keeps a second set of sums, which limits a tile to 192 tokens.
template <typename Weights, int kTokens, bool kSegmented>
struct TiledGemm {
  static constexpr int kPairFeatures = 4 * kWarpgroupFeatures;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kTokenBytes = kTokens * kTileRowBytes;
  static constexpr int kStageBytes = kTokenBytes + 2 * sizeof(typename Weights::Tile);
  static constexpr int kStages = 192 * 1024 / kStageBytes;
  static constexpr int kStoreTokens = 32;
  static constexpr int kStoreBuffers = 4;
  static constexpr int kBandTiles = 8;  // token tiles that go through the features together

  struct Memory {
    uint8_t tokens[kStages][kTokenBytes];
    uint8_t out[2][kStoreBuffers][kStoreTokens * kTileRowBytes];
    typename Weights::Tile weights[kStages][2];
    alignas(8) float multipliers[2][kTokens + kWarpgroupFeatures];  // tokens', then features'
    Barrier full[kStages];
    Barrier empty[kStages];
    typename Weights::Table table;
  };

  struct Params {
    CUtensorMap tokens;
    CUtensorMap out;
    Weights weights;
    GemmArgs args;
    Segments segments;
    int token_tiles;
    int feature_pairs;
  };

  struct Tile {
    int first_token;
    int feature_tile;  // the first of this block's two
  };

  const Params& params;
  Memory& memory;

  __device__ int tiles() const { return params.token_tiles * params.feature_pairs; }

  // Tiles that run at one time form a near-square, so their operands stay in the L2 cache.
  __device__ Tile find(int index) const {
    const int band = index / (kBandTiles * params.feature_pairs);
    const int within = index % (kBandTiles * params.feature_pairs);
    const int height = min(kBandTiles, params.token_tiles - band * kBandTiles);
    return {(band * kBandTiles + within % height) * kTokens,
            within / height * 4 + static_cast<int>(blockIdx.x % 2) * 2};
  }

  __device__ void load() const {
    const int half = blockIdx.x % 2;
    RingPosition ring;
    for (int index = blockIdx.x / 2; index < tiles(); index += gridDim.x / 2) {
      const Tile tile = find(index);
#pragma unroll 1
      for (int step = 0; step < params.segments.steps; ++step, ring.advance(kStages)) {
        Barrier& full = memory.full[ring.stage];
        memory.empty[ring.stage].wait(ring.phase ^ 1);
        full.arrive_expecting(kStageBytes);
        load_tile_for_pair(memory.tokens[ring.stage] + half * kTokenBytes / 2, params.tokens,
                           tile.first_token + half * kTokens / 2, step * Weights::kStepElements,
                           full);
        params.weights.load(memory.weights[ring.stage][0], tile.feature_tile, step, full);
        params.weights.load(memory.weights[ring.stage][1], tile.feature_tile + 1, step, full);
      }
    }
  }

  // Starts copying a tile's multipliers, which would not fit in registers beside the sums.
  __device__ void fetch_multipliers(int warpgroup, int first_token, int first_feature) const {
    const GemmArgs& args = params.args;
    if (args.weight_multipliers == nullptr) return;
#pragma unroll
    for (int i = threadIdx.x % kWarpgroupThreads; i < kTokens + kWarpgroupFeatures;
         i += kWarpgroupThreads) {
      const float* source =
          i < kTokens
              ? args.x.multipliers + min(int64_t{first_token + i}, args.rows - 1)
              : args.weight_multipliers + min(int64_t{first_feature + i - kTokens}, args.n - 1);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                       shared_address(&memory.multipliers[warpgroup][i])),
                   "l"(source));
    }
  }

  __device__ void sum_segment(float (&sums)[kTokens / 2], int steps, int warpgroup,
                              RingPosition& ring) const {
    const int lane = threadIdx.x % 32;
    int previous = 0;
    const auto release = [&] {
      if (lane < 2) memory.empty[previous].arrive_in(lane);
    };
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance(kStages)) {
      memory.full[ring.stage].wait(ring.phase);
      Weights::template multiply<kTokens>(sums, memory.weights[ring.stage][warpgroup], memory.table,
                                          memory.tokens[ring.stage], step > 0, [&] {
                                            if (step > 0) release();
                                          });
      previous = ring.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    release();
  }

  // Transposes the sums into [token, feature] pieces and hands each to the copy engine.
  __device__ void store(const float (&sums)[kTokens / 2], int warpgroup, int first_token,
                        int first_feature, int& buffer) const {
    const GemmArgs& args = params.args;
    const int thread = threadIdx.x % kWarpgroupThreads;
    const int lane = thread % 32;
    const float* multipliers = memory.multipliers[warpgroup];
    asm volatile("cp.async.wait_all;" ::: "memory");
    named_sync(1 + warpgroup, kWarpgroupThreads);

    constexpr bool kScaled = Weights::kElementBytes == 1;
    float weight_multipliers[2];
    float biases[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int feature = thread / 32 * 16 + lane / 4 + 8 * i;
      weight_multipliers[i] = kScaled ? multipliers[kTokens + feature] : 1.0F;
      biases[i] =
          args.bias ? to_float(args.bias[min(int64_t{first_feature + feature}, args.n - 1)]) : 0.0F;
    }
    const int row = lane % 8 + lane / 16 * 8;
    const int offset = row * kTileRowBytes + ((thread / 32 * 2 + lane / 8 % 2) ^ (lane % 8)) * 16;

#pragma unroll
    for (int piece = 0; piece < kTokens; piece += kStoreTokens) {
      uint8_t* out = memory.out[warpgroup][buffer];
      buffer = (buffer + 1) % kStoreBuffers;
#pragma unroll
      for (int token = piece; token < piece + kStoreTokens; token += 16) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 scale =
              kScaled
                  ? *reinterpret_cast<const float2*>(multipliers + token + i / 2 * 8 + lane % 4 * 2)
                  : float2{1.0F, 1.0F};
          const float* sum = sums + token / 2 + 2 * i;
          pairs[i] = pack_bf16(finish(sum[0], scale.x, weight_multipliers[i % 2], biases[i % 2]),
                               finish(sum[1], scale.y, weight_multipliers[i % 2], biases[i % 2]));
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
      if (thread == 0) store_tile(out, params.out, first_token + piece, first_feature);
    }
  }

  __device__ void multiply(int warpgroup) const {
    RingPosition ring;
    int buffer = 0;
    for (int index = blockIdx.x / 2; index < tiles(); index += gridDim.x / 2) {
      const Tile tile = find(index);
      const int first_feature = (tile.feature_tile + warpgroup) * kWarpgroupFeatures;
      fetch_multipliers(warpgroup, tile.first_token, first_feature);
      float total[kTokens / 2];
      const Segments& segments = params.segments;
      sum_segment(total, kSegmented ? segments.start(1) : segments.steps, warpgroup, ring);
      if constexpr (kSegmented) {
#pragma unroll 1
        for (int segment = 1; segment < segments.count; ++segment) {
          float sums[kTokens / 2];
          sum_segment(sums, segments.start(segment + 1) - segments.start(segment), warpgroup, ring);
#pragma unroll
          for (int i = 0; i < kTokens / 2; ++i) total[i] += sums[i];
        }
      }
      store(total, warpgroup, tile.first_token, first_feature, buffer);
    }
    wait_for_stores<0>();
  }

  __device__ void run() const {
    const int thread = threadIdx.x;
    if (thread < kStages) {
      memory.full[thread].init(1);
      memory.empty[thread].init(2 * 2 * kWarpgroupThreads / 32);
      publish_barriers();
    }
    memory.table.fill(thread);
    cluster_sync();
    wait_for_inputs();
    const int warpgroup = __shfl_sync(kAllLanes, thread / kWarpgroupThreads, 0);
    if (warpgroup == 2) {
      keep_few_registers();
      if (thread % kWarpgroupThreads == 0) load();
      __syncwarp();
      cluster_leave();
    } else {
      take_many_registers();
      multiply(warpgroup);
      cluster_leave();
    }
  }
};

template <typename Gemm>
__global__ void __launch_bounds__(Gemm::kThreads, 1)
    tiled_gemm_kernel(const __grid_constant__ typename Gemm::Params params) {
  extern __shared__ __align__(1024) uint8_t tiled_memory[];
  Gemm{params, *reinterpret_cast<typename Gemm::Memory*>(tiled_memory)}.run();
}

// Needs n to be a multiple of 8.
template <typename Weights, int kTokens, bool kSegmented>
void tiled_gemm(const GemmArgs& args, Stream stream) {
  using Gemm = TiledGemm<Weights, kTokens, kSegmented>;
  static_assert(sizeof(typename Gemm::Memory) <= 227 * 1024);
  const Weights weights(args);
  Segments segments(args.n, weights.steps);
  TUNE_SEGMENTS
  const typename Gemm::Params params{token_map<Weights>(args, kTokens / 2),
                                     tile_map(args.out, 2, args.rows, args.n, Gemm::kStoreTokens),
                                     weights,
                                     args,
                                     segments,
                                     static_cast<int>(ceil_div(args.rows, kTokens)),
                                     static_cast<int>(ceil_div(args.n, Gemm::kPairFeatures))};
  const int pairs = std::min(params.token_tiles * params.feature_pairs, multiprocessors() / 2);
  const LaunchShape shape{.grid = dim3(2 * pairs),
                          .block = Gemm::kThreads,
                          .shared_bytes = sizeof(typename Gemm::Memory),
                          .cluster = 2,
                          .overlap = true};
  launch("tiled_gemm", tiled_gemm_kernel<Gemm>, shape, stream, params);
}

}  // namespace minite::cuda
