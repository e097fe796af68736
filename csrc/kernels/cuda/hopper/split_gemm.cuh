// The GEMM for few tokens, where reading the weights takes the time.
//
// A block sums one segment of one tile. The blocks of a cluster deal the tile's pieces out among
// them, and each adds the segments of its own. A block starts on its weights while the kernels
// before it still run.
#pragma once

#include "kernels/cuda/hopper/operands.cuh"

namespace minite::cuda {

// kAligned says that n is a multiple of 4.
template <typename Weights, int kTokens, int kWarpgroups, bool kAligned>
struct SplitGemm {
  static constexpr int kFeatures = kWarpgroups * kWarpgroupFeatures;
  static constexpr int kMultipliers = kWarpgroups * kWarpgroupThreads;
  static constexpr int kLoaders = kTokens <= 16 ? 2 : 1;  // the last warps
  static constexpr int kThreads = kMultipliers + 32 * kLoaders;
  // Few enough to leave room for the kernels before and after, which wait beside this one.
  static constexpr int kRegisters = kTokens <= 32 ? 64 : kTokens <= 64 ? 80 : 120;
  static constexpr int kMaxStages = 32;
  // Stages that load before the tokens are ready. More would slow the kernel that makes the tokens.
  static constexpr int kEarlyStages = sizeof(typename Weights::Tile) < 4096 ? 16 : 8;
  static constexpr int kTokenBytes = kTokens * kTileRowBytes;
  static constexpr int kStageBytes = kTokenBytes + kWarpgroups * sizeof(typename Weights::Tile);

  // A lane's share of a piece, which is one warp's 16 features of 8 tokens.
  using Partial = typename Weights::Partial;
  struct alignas(2 * sizeof(Partial)) Share {
    Partial upper;
    Partial lower;  // eight features on
  };
  using Piece = Share[32];

  static constexpr int inbox_bytes(int segments) {
    return segments == 1
               ? 0
               : ceil_div(kMultipliers / 32 * kTokens / 8, segments) * segments * sizeof(Piece);
  }

  // All token tiles follow it, then all weight tiles, then the inbox.
  struct alignas(1024) Header {
    Barrier full[kMaxStages];
    Barrier empty[kMaxStages];
    Barrier delivered;  // the inbox and the token multipliers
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
  };

  const Params& params;
  Header& header;
  const int first_step = params.segments.start(blockIdx.x);
  const int steps = params.segments.start(blockIdx.x + 1) - first_step;
  const int first_token = blockIdx.z * kTokens;
  const int tokens = static_cast<int>(min(int64_t{kTokens}, params.args.rows - first_token));
  const int warp_pieces = ceil_div(tokens, 8);
  const int segments = params.segments.count;
  const int segment = blockIdx.x;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;

  __device__ uint8_t* token_tile(int stage) const {
    return reinterpret_cast<uint8_t*>(&header + 1) + stage * kTokenBytes;
  }

  __device__ typename Weights::Tile& weight_tile(int stage, int warpgroup) const {
    return reinterpret_cast<typename Weights::Tile*>(
        token_tile(params.stages))[stage * kWarpgroups + warpgroup];
  }

  // Piece p goes to block p % segments, and there to row p / segments of the inbox.
  __device__ Share* inbox(int row, int from) const {
    return reinterpret_cast<Piece*>(&weight_tile(params.stages, 0))[row * segments + from] + lane;
  }

  __device__ void load_weights(int stage, int step) const {
    header.full[stage].arrive_expecting(kStageBytes);
#pragma unroll
    for (int i = 0; i < kWarpgroups; ++i) {
      params.weights.load(weight_tile(stage, i), 0, blockIdx.y * kWarpgroups + i, first_step + step,
                          header.full[stage], params.reuse);
    }
  }

  __device__ void load_tokens(int stage, int step) const {
    load_tile(token_tile(stage), params.tokens, first_token,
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

  // One warp cannot start copies as fast as narrow tiles are multiplied, so loaders take steps in
  // turn. The first stages go out one to a lane; lane 0 then refills them as they empty.
  __device__ void load() const {
    const int loader = warp - kMultipliers / 32;
    const int ahead = min(steps, params.stages);
    const int early = min(ahead, kEarlyStages);
    const int first = loader + lane * kLoaders;
    if (first < early) load_weights(first, first);
    if (first == 0) prefetch_map(params.tokens);
    const int own_pieces = (kMultipliers / 32 * warp_pieces + segments - 1 - segment) / segments;
    if (segments > 1) cluster_wait();
    wait_for_inputs();
    if (first < ahead) load_tokens(first, first);
    if (first >= early && first < ahead) load_weights(first, first);
    if (loader == kLoaders - 1) {
      load_token_multipliers();
      header.delivered.await_copied_words();
      __syncwarp();
      if (lane == 0)
        header.delivered.arrive_expecting(segments > 1 ? own_pieces * segments * sizeof(Piece) : 0);
    }
    if (lane != 0) return;
    RingPosition ring{loader};
    for (int step = ahead + loader; step < steps; step += kLoaders) {
      header.empty[ring.stage].wait(ring.phase);
      load_weights(ring.stage, step);
      load_tokens(ring.stage, step);
      for (int i = 0; i < kLoaders; ++i) ring.advance(params.stages);
    }
  }

  __device__ void sum_segment(float (&sums)[kTokens / 2]) const {
    RingPosition ring;
    int previous = 0;
    for (int step = 0; step < steps; ++step, ring.advance(params.stages)) {
      header.full[ring.stage].wait(ring.phase);
      Weights::template multiply<kTokens>(sums, weight_tile(ring.stage, warp / 4), header.table,
                                          token_tile(ring.stage), step > 0, [&] {
                                            if (step > 0 && lane == 0)
                                              header.empty[previous].arrive();
                                          });
      previous = ring.stage;
    }
    wgmma_wait<0>();
    pin(sums);
  }

  // What a thread needs to store its warp's pieces. It is all read before the sums are ready.
  struct Writer {
    float multipliers[2];
    float biases[2];
    Bf16* out;  // four neighbouring features of token lane / 4 of the first piece
    int64_t n;
    int features;  // how many lie inside the matrix from `out` on
  };

  __device__ Writer writer() const {
    const GemmArgs& args = params.args;
    const int64_t first = int64_t{blockIdx.y} * kFeatures + 16 * warp;
    const int64_t mine = first + lane % 2 * 8 + lane % 4 / 2 * 4;
    Writer result{{},
                  {},
                  args.out + (first_token + lane / 4) * args.n + mine,
                  args.n,
                  static_cast<int>(args.n - mine)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t feature = min(first + lane / 4 + 8 * i, args.n - 1);
      result.multipliers[i] = args.weight_multipliers ? args.weight_multipliers[feature] : 1.0F;
      result.biases[i] = args.bias ? to_float(args.bias[feature]) : 0.0F;
    }
    return result;
  }

  // The four features that this thread stores of a piece.
  __device__ uint2 finish_piece(const Writer& writer, int piece, float2 upper, float2 lower) const {
    const float2 scale =
        reinterpret_cast<const float2*>(header.token_multipliers)[4 * piece + lane % 4];
    const auto features = [&](float2 sums, int i) {
      return transpose_8x8(
          pack_bf16(finish<Weights>(sums.x, scale.x, writer.multipliers[i], writer.biases[i]),
                    finish<Weights>(sums.y, scale.y, writer.multipliers[i], writer.biases[i])));
    };
    const uint32_t low = features(upper, 0);
    const uint32_t high = features(lower, 1);
    const bool odd = lane % 2 == 1;
    const uint32_t taken = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
    return odd ? uint2{taken, high} : uint2{low, taken};
  }

  // It does not branch, so that the pieces of a warp overlap.
  __device__ void store(const Writer& writer, int piece, uint2 four) const {
    const int features = 8 * piece + lane / 4 < tokens ? writer.features : 0;
    Bf16* out = writer.out + 8 * piece * writer.n;
    if constexpr (kAligned) {
      asm volatile(
          "{ .reg .pred p; setp.gt.s32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(out),
          "r"(four.x), "r"(four.y), "r"(features));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < features)
          out[i] = {static_cast<uint16_t>((i < 2 ? four.x : four.y) >> (16 * (i % 2)))};
      }
    }
  }

  __device__ void multiply_alone() const {
    const Writer mine = writer();
    float sums[kTokens / 2];
    sum_segment(sums);
    header.delivered.wait(0);
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
      store(mine, i,
            finish_piece(mine, i, {sums[4 * i], sums[4 * i + 1]},
                         {sums[4 * i + 2], sums[4 * i + 3]}));
    }
  }

  __device__ void multiply_shared() const {
    const Writer mine = writer();
    int block = warp * warp_pieces % segments;
    int row = warp * warp_pieces / segments;
    int own_piece = segment - block + (segment < block ? segments : 0);
    int own_row = row + (segment < block ? 1 : 0);
    cluster_wait();
    float sums[kTokens / 2];
    sum_segment(sums);
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
      if (i >= warp_pieces) break;
      const Share share{Partial::of(sums[4 * i], sums[4 * i + 1]),
                        Partial::of(sums[4 * i + 2], sums[4 * i + 3])};
      send(share, block, inbox(row, segment), header.delivered);
      if (++block == segments) block = 0, ++row;
    }
    header.delivered.wait(0);
#pragma unroll 2
    for (; own_piece < warp_pieces; own_piece += segments, ++own_row) {
      Share total = *inbox(own_row, 0);
#pragma unroll
      for (int from = 1; from < kMaxSegments; ++from) {
        if (from >= segments) continue;
        const Share next = *inbox(own_row, from);
        total.upper.add(next.upper);
        total.lower.add(next.lower);
      }
      store(mine, own_piece,
            finish_piece(mine, own_piece, total.upper.value(), total.lower.value()));
    }
  }

  __device__ void run() const {
    const int thread = threadIdx.x;
    release_dependents();
    if (thread < params.stages) {
      header.full[thread].init(1);
      header.empty[thread].init(kMultipliers / 32);
      if (thread == 0) header.delivered.init(1);
      publish_barriers();
    }
    header.table.fill(thread);
    __syncthreads();
    if (segments > 1) cluster_arrive();
    if (thread >= kMultipliers) return load();
    segments > 1 ? multiply_shared() : multiply_alone();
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
  const int stages = std::clamp(
      std::min((budget - fixed) / Gemm::kStageBytes, ceil_div(segments.steps, segments.count)), 2,
      Gemm::kMaxStages);
  const typename Gemm::Params params{token_map<Weights>(args, kTokens),
                                     weights,
                                     args,
                                     segments,
                                     stages,
                                     args.rows <= kTokens ? Reuse::kNone : Reuse::kLikely};
  const LaunchShape shape{
      .grid = dim3(segments.count, ceil_div(args.n, Gemm::kFeatures), ceil_div(args.rows, kTokens)),
      .block = Gemm::kThreads,
      .shared_bytes =
          static_cast<size_t>(std::max(fixed + stages * Gemm::kStageBytes, kOverHalfMemory)),
      .cluster = dim3(segments.count),
      .overlap = true};
  launch("split_gemm", split_gemm_kernel<Gemm>, shape, stream, params);
}

}  // namespace minite::cuda
