// The GEMM for few tokens, where reading the weights takes the time.
//
// A block sums one segment of one tile. The blocks of a cluster deal the tile's pieces out among
// them, and each adds the segments of its own. A block starts on its weights while the kernels
// before it still run.
#pragma once

#include "kernels/cuda/hopper/multiply.cuh"
#include "kernels/cuda/hopper/pace.cuh"
#include "kernels/cuda/hopper/piece_writer.cuh"

namespace minite::cuda {

// kAligned says that n is a multiple of 4.
template <typename Weights, int kTokens, int kWarpgroups, bool kAligned>
struct SplitGemm {
  using Writer = PieceWriter<Weights, kAligned>;
  static constexpr int kFeatures = kWarpgroups * kWarpgroupFeatures;
  static constexpr int kMultipliers = kWarpgroups * kWarpgroupThreads;
  // A wide tile takes the registers of a whole loading warpgroup. That leaves no room beside it, so
  // the next kernel starts only once the sums are ready.
  static constexpr bool kWide = kTokens > 128;
  // The next two warps load the weights and the tokens.
  static constexpr int kThreads = kMultipliers + (kWide ? kWarpgroupThreads : 64);
  // Steps in a stage. Widening is bound by its waits, so it waits less often where registers allow.
  static constexpr int kSteps = !Weights::kPacked || kTokens > 64 || !kAligned ? 1
                                : kTokens == 8 ? 2 * Weights::kElementBytes
                                               : 2;
  // Few enough to leave room for the kernels before and after, which wait beside this one.
  static constexpr int kRegisters = kWide          ? even_registers(kWarpgroups)
                                    : kTokens > 64 ? 120
                                                   : (kTokens > 32 ? 80 : 64) +
                                                         (kSteps > 1 ? 24 + 4 * kSteps : 0);
  // Steps that load at once, before pacing sets in. BF16 weights do best with one large burst.
  static constexpr int kFirstSteps = Weights::kPacked ? 2 : 8;
  // FP8 products wait for their tokens more than for their weights.
  static constexpr double kSlowdown = !Weights::kPacked ? 7 : Weights::kElementBytes == 1 ? 1.3 : 1;
  // Cycles between the first tiles of tokens. In one burst, the very first would arrive late.
  static constexpr int kTokenGap = kTokens > 64 ? kTokens * 6 / 5 : 0;
  static constexpr int kMaxStages = 32;
  static constexpr int kTokenBytes = kTokens * kTileRowBytes;
  static constexpr int kWeightBytes = kWarpgroups * sizeof(typename Weights::Tile);
  static constexpr int kStageBytes = kSteps * (kTokenBytes + kWeightBytes);

  // Pieces travel between blocks in parcels, of two where that makes 16 bytes a lane.
  using Partial = typename Weights::Partial;
  static constexpr int kParcelPieces = kTokens > 64 && sizeof(Partial) == 4 ? 2 : 1;
  struct alignas(2 * kParcelPieces * sizeof(Partial)) Share {
    Partial pairs[2 * kParcelPieces];  // in the order of the sums
  };
  using Parcel = Share[32];
  static constexpr int kWarpParcels = kTokens / 8 / kParcelPieces;

  static constexpr int inbox_bytes(int segments) {
    return segments == 1
               ? 0
               : ceil_div(kMultipliers / 32 * kWarpParcels, segments) * segments * sizeof(Parcel);
  }

  // All token tiles follow it, then all weight tiles, then the inbox.
  struct alignas(1024) Header {
    Barrier full[kMaxStages];
    Barrier reached[kMaxStages];  // by all multiplying warps, which frees the stage before
    Barrier delivered;            // the inbox and the token multipliers
    alignas(8) float token_multipliers[kTokens];
    typename Weights::Table table;
  };

  struct Params {
    CUtensorMap tokens;
    Weights weights;
    GemmArgs args;
    Segments segments;
    int stages;
    Reuse reuse;
    int step_cycles;   // the pace of one warpgroup's weights
    int loaded_bytes;  // of a tile of tokens
  };

  const Params& params;
  Header& header;
  const int segment = blockIdx.x;
  const int first_step = params.segments.start(segment);
  const int steps = params.segments.start(segment + 1) - first_step;
  const int first_token = blockIdx.z * kTokens;
  const int tokens = static_cast<int>(min(int64_t{kTokens}, params.args.rows - first_token));
  const int warp_parcels = ceil_div(tokens, 8 * kParcelPieces);
  const int segments = params.segments.count;
  const int warp = uniform_index<32>();
  const int lane = threadIdx.x % 32;

  __device__ uint8_t* token_tile(int stage) const {
    return reinterpret_cast<uint8_t*>(&header + 1) + stage * kSteps * kTokenBytes;
  }

  __device__ typename Weights::Tile& weight_tile(int stage, int warpgroup) const {
    return reinterpret_cast<typename Weights::Tile*>(
        token_tile(params.stages))[(stage * kWarpgroups + warpgroup) * kSteps];
  }

  // Parcel p goes to block p % segments, and there to row p / segments of the inbox.
  __device__ Share* inbox(int row, int from) const {
    return reinterpret_cast<Parcel*>(&weight_tile(params.stages, 0))[row * segments + from] + lane;
  }

  // A turn is what one stage holds at a time. Only the last can be short.
  __device__ int steps_of(int turn) const { return min(kSteps, steps - turn * kSteps); }

  // Waits until the turn's stage is free, and moves on.
  __device__ int take_stage(RingPosition& ring, int turn) const {
    const int stage = ring.stage;
    ring.advance(params.stages);
    // This phase frees nothing and is long over, but compute-sanitizer wants each one waited for.
    if (turn == params.stages) header.reached[0].wait(0);
    if (turn >= params.stages) header.reached[ring.stage].wait(ring.phase ^ 1);
    return stage;
  }

  __device__ void load_weights() const {
    if (!elected()) return;
    Pace pace(-kFirstSteps * kWarpgroups * params.step_cycles);
    RingPosition ring;
#pragma unroll 1
    for (int turn = 0; turn * kSteps < steps; ++turn) {
      const int stage = take_stage(ring, turn);
      Barrier& full = header.full[stage];
      full.arrive_expecting(steps_of(turn) * kWeightBytes);
#pragma unroll
      for (int i = 0; i < kWarpgroups; ++i) {
        pace.take_turn(kSteps * params.step_cycles,
                       [&] { return turn >= params.stages || header.full[0].has_passed(0); });
        params.weights.load(weight_tile(stage, i), 0, blockIdx.y * kWarpgroups + i,
                            first_step + turn * kSteps, full, params.reuse, steps_of(turn));
      }
    }
  }

  __device__ void load_step_tokens(int stage, int step) const {
    load_tile(token_tile(stage) + step % kSteps * kTokenBytes, params.tokens, first_token,
              (first_step + step) * Weights::kStepElements, header.full[stage]);
  }

  __device__ void load_token_multipliers() const {
    const float* multipliers = params.args.x.multipliers;
#pragma unroll
    for (int token = lane; token < kTokens; token += 32) {
      if (multipliers == nullptr || token >= tokens) {
        header.token_multipliers[token] = 1.0F;
        continue;
      }
      copy_word(header.token_multipliers + token, multipliers + first_token + token);
    }
  }

  __device__ void load_tokens() const {
    const int turns = ceil_div(steps, kSteps);
    const int ahead = min(turns, params.stages);
    if (lane < ahead) header.full[lane].arrive_expecting(steps_of(lane) * params.loaded_bytes);
    if (lane == 0) prefetch_map(params.tokens);
    const int own_parcels = (kMultipliers / 32 * warp_parcels + segments - 1 - segment) / segments;
    if (segments > 1) cluster_wait();
    if (elected()) {
#pragma unroll 1
      for (int step = 0; step < min(steps, ahead * kSteps); ++step) {
        if (step == 0) wait_for_inputs();  // in here, with the first address ready
        load_step_tokens(step / kSteps, step);
        if constexpr (kTokenGap > 0) wait_cycles(kTokenGap);
      }
    }
    __syncwarp();
    wait_for_inputs();
    load_token_multipliers();
    header.delivered.arrive_after_copies();
    __syncwarp();
    if (!elected()) return;
    header.delivered.arrive_expecting(own_parcels * (segments - 1) * sizeof(Parcel));
    RingPosition ring{.phase = 1};
#pragma unroll 1
    for (int turn = ahead; turn < turns; ++turn) {
      const int stage = take_stage(ring, turn);
      header.full[stage].arrive_expecting(steps_of(turn) * params.loaded_bytes);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (i < steps_of(turn)) load_step_tokens(stage, turn * kSteps + i);
      }
    }
  }

  // Starts kCount steps of the ring's stage, from its step `first` on.
  template <int kCount, typename Done>
  __device__ __forceinline__ void start_steps(float (&sums)[kTokens / 2], int stage, int first,
                                              bool add, Done previous_done) const {
    const uint64_t b =
        advance_descriptor(tile_descriptor(token_tile(0)), (stage * kSteps + first) * kTokenBytes);
    multiply_steps<Weights, kTokens, kCount>(sums, &weight_tile(stage, warp / 4) + first,
                                             header.table, b, add, previous_done);
  }

  __device__ __forceinline__ void sum_segment(float (&sums)[kTokens / 2]) const {
    RingPosition ring;
    int step = 0;
    if (kSteps == 1 || steps >= kSteps) {
#pragma unroll 1
      do {
        header.full[ring.stage].wait(ring.phase);
        start_steps<kSteps>(sums, ring.stage, 0, step > 0,
                            [&] { header.reached[ring.stage].arrive_as_warp(); });
        step += kSteps;
        ring.advance(params.stages);
      } while (step + kSteps <= steps);
      wgmma_wait<0>();
      pin(sums);
    }
    if (kSteps == 1 || step == steps) return;
    header.full[ring.stage].wait(ring.phase);
    int i = 0;
#pragma unroll 1
    do {
      start_steps<1>(sums, ring.stage, i, step + i > 0, [] {});
    } while (step + ++i < steps);
    wgmma_wait<0>();
    pin(sums);
  }

  __device__ __forceinline__ void finish_alone(const Writer& writer,
                                               const float (&sums)[kTokens / 2]) const {
    header.delivered.wait(0);
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
      writer.write(i, {sums[4 * i], sums[4 * i + 1]}, {sums[4 * i + 2], sums[4 * i + 3]});
    }
  }

  __device__ __forceinline__ void finish_shared(const Writer& writer,
                                                const float (&sums)[kTokens / 2]) const {
    int block = warp * warp_parcels % segments;
    int row = warp * warp_parcels / segments;
    int own_parcel = segment - block + (segment < block ? segments : 0);
    int own_row = row + (segment < block ? 1 : 0);
#pragma unroll
    for (int i = 0; i < kWarpParcels; ++i) {
      if (i >= warp_parcels) break;
      Share share;
#pragma unroll
      for (int j = 0; j < 2 * kParcelPieces; ++j) {
        const float* pair = sums + 4 * kParcelPieces * i + 2 * j;
        share.pairs[j] = Partial::of(pair[0], pair[1]);
      }
      // The links between blocks set the time. What stays here is read by the lane that wrote it.
      if (block == segment) {
        *inbox(row, segment) = share;
      } else {
        send(share, block, inbox(row, segment), header.delivered);
      }
      if (++block == segments) block = 0, ++row;
    }
    header.delivered.wait(0);
#pragma unroll 2
    for (; own_parcel < warp_parcels; own_parcel += segments, ++own_row) {
      Share total = *inbox(own_row, 0);
#pragma unroll
      for (int from = 1; from < kMaxSegments; ++from) {
        if (from >= segments) continue;
        const Share next = *inbox(own_row, from);
#pragma unroll
        for (int j = 0; j < 2 * kParcelPieces; ++j) total.pairs[j].add(next.pairs[j]);
      }
#pragma unroll
      for (int j = 0; j < kParcelPieces; ++j) {
        writer.write(kParcelPieces * own_parcel + j, total.pairs[2 * j].value(),
                     total.pairs[2 * j + 1].value());
      }
    }
  }

  __device__ __forceinline__ void multiply() const {
    const Writer writer(params.args, int64_t{blockIdx.y} * kFeatures + 16 * warp, first_token,
                        tokens, header.token_multipliers);
    if (segments > 1) cluster_wait();
    float sums[kTokens / 2];
    if constexpr (kWide) {
      claim<true>(sums);
    } else {
#pragma unroll
      for (float& sum : sums) sum = 0;  // as in claim(), and here for CUDA 13 too
      pin(sums);
    }
    sum_segment(sums);
    if (kWide) release_dependents();
    segments > 1 ? finish_shared(writer, sums) : finish_alone(writer, sums);
  }

  __device__ void run() const {
    const int thread = threadIdx.x;
    if (!kWide) release_dependents();
    // For a block that found no room until its inputs were ready.
    if constexpr (Weights::kPacked) {
      if (warp == kMultipliers / 32 && lane < kWarpgroups) {
        params.weights.prefetch(0, blockIdx.y * kWarpgroups + lane, first_step,
                                min(steps, kTokens <= 16 ? 1 : 2));
      }
    }
    if (thread < params.stages) {
      header.full[thread].init(2);
      header.reached[thread].init(kMultipliers / 32);
      if (thread == 0) header.delivered.init(32 + 1);
      publish_barriers();
    }
    header.table.fill(thread);
    __syncthreads();
    if (segments > 1) cluster_arrive();
    if constexpr (kWide) {
      if (warp >= kMultipliers / 32) {
        keep_few_registers<32>();
        if (warp == kMultipliers / 32) load_weights();
        if (warp == kMultipliers / 32 + 1) load_tokens();
      } else {
        take_many_registers<32, kWarpgroups>();
        multiply();
      }
    } else {
      if (warp == kMultipliers / 32) return load_weights();
      if (warp > kMultipliers / 32) return load_tokens();
      multiply();
    }
  }
};

template <typename Gemm>
__global__ void __maxnreg__(Gemm::kRegisters)
    split_gemm_kernel(const __grid_constant__ typename Gemm::Params params) {
  Gemm{params, block_memory<typename Gemm::Header>()}.run();
}

// Two blocks never share a multiprocessor. Blocks start early, wherever there is room, and would
// otherwise crowd onto those that the kernel before left idle, and take twice as long there.
inline constexpr int kOverHalfMemory = 114 * 1024;

// A block spends about `budget` bytes of shared memory.
template <typename Weights, int kTokens, int kWarpgroups, bool kAligned = true>
void split_gemm(const GemmArgs& args, int budget, Stream stream) {
  using Gemm = SplitGemm<Weights, kTokens, kWarpgroups, kAligned>;
  const Weights weights(args, 1);
  const Segments segments(args.n, weights);
  const int fixed = sizeof(typename Gemm::Header) + Gemm::inbox_bytes(segments.count);
  const int stages = std::clamp(std::min((budget - fixed) / Gemm::kStageBytes,
                                         ceil_div(segments.steps, segments.count * Gemm::kSteps)),
                                2, Gemm::kMaxStages);
  const dim3 grid(segments.count, ceil_div(args.n, Gemm::kFeatures), ceil_div(args.rows, kTokens));
  const int64_t running = std::min<int64_t>(grid.x * grid.y, multiprocessors());
  // The copy engine is slow to fill in missing rows. Their sums are never stored.
  const auto loaded_tokens = static_cast<int>(std::min<int64_t>(args.rows, kTokens));
  const typename Gemm::Params params{
      token_map<Weights>(args, loaded_tokens),
      weights,
      args,
      segments,
      stages,
      args.rows <= kTokens ? Reuse::kNone : Reuse::kLikely,
      static_cast<int>(turn_cycles(running * sizeof(typename Weights::Tile)) * Gemm::kSlowdown),
      loaded_tokens * kTileRowBytes};
  const LaunchShape shape{.grid = grid,
                          .block = Gemm::kThreads,
                          .shared_bytes = static_cast<size_t>(
                              std::max(fixed + stages * Gemm::kStageBytes, kOverHalfMemory)),
                          .cluster = dim3(segments.count),
                          .overlap = true};
  launch("split_gemm", split_gemm_kernel<Gemm>, shape, stream, params);
}

}  // namespace minite::cuda
