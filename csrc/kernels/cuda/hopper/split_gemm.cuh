// The GEMM for few tokens, where reading the weights takes the time.
//
// A block sums one segment of one tile, and its cluster adds the segments through shared memory. It
// starts on its weights while the kernels before it still run.
#pragma once

#include "kernels/cuda/hopper/operands.cuh"

namespace minite::cuda {

template <typename Weights, int kTokens, int kWarpgroups>
struct SplitGemm {
  static constexpr int kFeatures = kWarpgroups * kWarpgroupFeatures;
  static constexpr int kMultipliers = kWarpgroups * kWarpgroupThreads;
  static constexpr int kThreads = kMultipliers + 32;  // the last warp loads
  static constexpr int kLeastResident = kTokens * kWarpgroups > 128 ? 1 : 2;
  static constexpr int kMaxStages = 16;
  static constexpr int kTokenBytes = kTokens * kTileRowBytes;
  static constexpr int kStageBytes = kTokenBytes + kWarpgroups * sizeof(typename Weights::Tile);
  static constexpr int kSumStride = kFeatures + 4;  // spreads a warp's writes over all banks
  static constexpr int kSumBytes = kTokens * kSumStride * sizeof(float);

  // The stages follow it: all token tiles, then all weight tiles. The sums later take their place.
  struct alignas(1024) Header {
    Barrier full[kMaxStages];
    Barrier empty[kMaxStages];
    float token_multipliers[kTokens];
    typename Weights::Table table;
  };

  struct Params {
    CUtensorMap tokens;
    Weights weights;
    GemmArgs args;
    Segments segments;
    int stages;
    int prefetch;
  };

  const Params& params;
  Header& header;
  const int first_step = params.segments.start(blockIdx.x);
  const int steps = params.segments.start(blockIdx.x + 1) - first_step;
  const int first_token = blockIdx.z * kTokens;

  __device__ uint8_t* token_tile(int stage) const {
    return reinterpret_cast<uint8_t*>(&header + 1) + stage * kTokenBytes;
  }

  __device__ typename Weights::Tile& weight_tile(int stage, int warpgroup) const {
    return reinterpret_cast<typename Weights::Tile*>(
        token_tile(params.stages))[stage * kWarpgroups + warpgroup];
  }

  __device__ float* sum_row(int token) const {
    return reinterpret_cast<float*>(token_tile(0)) + token * kSumStride;
  }

  __device__ void load_weights(int stage, int step) const {
    header.full[stage].arrive_expecting(kStageBytes);
#pragma unroll
    for (int i = 0; i < kWarpgroups; ++i) {
      params.weights.load(weight_tile(stage, i), blockIdx.y * kWarpgroups + i, first_step + step,
                          header.full[stage]);
    }
  }

  __device__ void load_tokens(int stage, int step) const {
    load_tile(token_tile(stage), params.tokens, first_token,
              (first_step + step) * Weights::kStepElements, header.full[stage]);
  }

  // The first stages go out one to a lane; lane 0 then refills them as they empty.
  __device__ void load(int lane) const {
    const int ahead = min(steps, params.stages);
    if (lane < ahead) load_weights(lane, lane);
    if (lane == 0) prefetch_map(params.tokens);
    if (params.prefetch && lane < kWarpgroups && ahead < steps && blockIdx.z == 0) {
      params.weights.prefetch(blockIdx.y * kWarpgroups + lane, first_step + ahead, steps - ahead);
    }
    wait_for_inputs();
    if (lane < ahead) load_tokens(lane, lane);
    if (lane != 0) return;
    RingPosition ring;
    for (int step = ahead; step < steps; ++step, ring.advance(params.stages)) {
      header.empty[ring.stage].wait(ring.phase);
      load_weights(ring.stage, step);
      load_tokens(ring.stage, step);
    }
  }

  // Leaves this segment's sums in shared memory, a row for each token.
  __device__ void multiply() const {
    const int thread = threadIdx.x;
    const int lane = thread % 32;
    const GemmArgs& args = params.args;
    wait_for_inputs();
    float token_multiplier = 1.0F;
    if (args.x.multipliers != nullptr && thread < kTokens && first_token + thread < args.rows) {
      token_multiplier = args.x.multipliers[first_token + thread];
    }

    float sums[kTokens / 2];
    RingPosition ring;
    int previous = 0;
    for (int step = 0; step < steps; ++step, ring.advance(params.stages)) {
      header.full[ring.stage].wait(ring.phase);
      Weights::template multiply<kTokens>(sums, weight_tile(ring.stage, thread / kWarpgroupThreads),
                                          header.table, token_tile(ring.stage), step > 0, [&] {
                                            if (step > 0 && lane == 0)
                                              header.empty[previous].arrive();
                                          });
      previous = ring.stage;
    }
    wgmma_wait<0>();
    pin(sums);

    named_sync(1, kMultipliers);  // the sums overwrite stages that other warps were reading
    if (thread < kTokens) header.token_multipliers[thread] = token_multiplier;
    float* mine = sum_row(2 * (lane % 4)) + thread / 32 * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      mine[(i / 4 * 8 + i % 2) * kSumStride + i / 2 % 2 * 8] = sums[i];
  }

  // A thread stores four neighbouring features of every few tokens.
  struct Columns {
    int64_t first;
    float multipliers[4];
    float biases[4];
  };

  __device__ Columns columns() const {
    const GemmArgs& args = params.args;
    Columns result{int64_t{blockIdx.y} * kFeatures + threadIdx.x % (kFeatures / 4) * 4, {}, {}};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t feature = min(result.first + i, args.n - 1);
      result.multipliers[i] = args.weight_multipliers ? args.weight_multipliers[feature] : 1.0F;
      result.biases[i] = args.bias ? to_float(args.bias[feature]) : 0.0F;
    }
    return result;
  }

  __device__ float4 add_segments(const float* sums) const {
    const int count = params.segments.count;
    if (count == 1) return *reinterpret_cast<const float4*>(sums);
    float4 parts[kMaxSegments];
#pragma unroll
    for (int i = 0; i < kMaxSegments; ++i) {
      if (i >= count) break;
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(parts[i].x), "=f"(parts[i].y), "=f"(parts[i].z), "=f"(parts[i].w)
                   : "r"(peer_address(sums, i)));
    }
    float4 total = parts[0];
#pragma unroll
    for (int i = 1; i < kMaxSegments; ++i) {
      if (i >= count) break;
      total = {total.x + parts[i].x, total.y + parts[i].y, total.z + parts[i].z,
               total.w + parts[i].w};
    }
    return total;
  }

  __device__ void store(const Columns& mine) const {
    const GemmArgs& args = params.args;
    const int tokens = static_cast<int>(min(int64_t{kTokens}, args.rows - first_token));
    constexpr int kTokensAtOnce = kMultipliers / (kFeatures / 4);
    const int count = params.segments.count;
    if (mine.first >= args.n) return;
#pragma unroll 2
    for (int token = threadIdx.x / (kFeatures / 4) * count + blockIdx.x; token < tokens;
         token += kTokensAtOnce * count) {
      const float4 total = add_segments(sum_row(token) + mine.first % kFeatures);
      float values[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] =
            finish(values[i], header.token_multipliers[token], mine.multipliers[i], mine.biases[i]);
      }
      Bf16* out = args.out + (first_token + token) * args.n + mine.first;
      if (args.n % 4 == 0) {
        *reinterpret_cast<uint2*>(out) = {pack_bf16(values[0], values[1]),
                                          pack_bf16(values[2], values[3])};
        continue;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (mine.first + i < args.n) out[i] = {static_cast<uint16_t>(pack_bf16(values[i], 0.0F))};
      }
    }
  }

  __device__ void run() const {
    const int thread = threadIdx.x;
    release_dependents();
    if (thread < params.stages) {
      header.full[thread].init(1);
      header.empty[thread].init(kMultipliers / 32);
      publish_barriers();
    }
    header.table.fill(thread);
    __syncthreads();

    Columns mine{};
    if (thread < kMultipliers) {
      mine = columns();
      multiply();
    } else {
      load(thread % 32);
      __syncwarp();
    }
    const bool shared = params.segments.count > 1;
    if (shared) {
      cluster_sync();
    } else {
      __syncthreads();
    }
    if (thread < kMultipliers) store(mine);
    if (shared) cluster_leave();
  }
};

template <typename Gemm>
__global__ void __launch_bounds__(Gemm::kThreads, Gemm::kLeastResident)
    split_gemm_kernel(const __grid_constant__ typename Gemm::Params params) {
  extern __shared__ __align__(1024) uint8_t split_memory[];
  Gemm{params, *reinterpret_cast<typename Gemm::Header*>(split_memory)}.run();
}

// `stage_budget` is the shared memory, in bytes, that a block may spend on stages.
template <typename Weights, int kTokens, int kWarpgroups>
void split_gemm(const GemmArgs& args, int stage_budget, Stream stream) {
  using Gemm = SplitGemm<Weights, kTokens, kWarpgroups>;
  const Weights weights(args);
  Segments segments(args.n, weights.steps);
  TUNE_SEGMENTS
  const int stages = std::clamp(
      std::min(stage_budget / Gemm::kStageBytes, ceil_div(segments.steps, segments.count)), 2,
      Gemm::kMaxStages);
  const typename Gemm::Params params{
      token_map<Weights>(args, kTokens), weights, args, segments, stages, TUNE("PREFETCH", 1)};
  const LaunchShape shape{
      .grid = dim3(segments.count, ceil_div(args.n, Gemm::kFeatures), ceil_div(args.rows, kTokens)),
      .block = Gemm::kThreads,
      .shared_bytes =
          sizeof(typename Gemm::Header) + std::max(stages * Gemm::kStageBytes, Gemm::kSumBytes),
      .cluster = dim3(segments.count),
      .overlap = true};
  launch("split_gemm", split_gemm_kernel<Gemm>, shape, stream, params);
}

}  // namespace minite::cuda
