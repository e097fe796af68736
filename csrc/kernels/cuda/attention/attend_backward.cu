// Attention's backward pass on Hopper's warpgroup instructions, after FlashAttention-3 (Shah et
// al., 2024).
//
// A block takes one job and one KV head. Each of two warpgroups holds the gradients of 64 keys and
// values, while 64 queries of one head pass at a time. Scores are kept as [keys, queries], so that
// they enter those two products from registers. Their gradient also goes through shared memory, and
// each warpgroup makes half of the columns of the queries' gradient from it.
#include "kernels/cuda/families.h"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/octet.cuh"

namespace minite::cuda {
namespace {

constexpr int kDim = kGradientHeadDim;
constexpr int kQueries = kJobRowStep;
constexpr float kScale = 0.08838834764831845F;  // 1 / sqrt(kDim)
constexpr int kBoth = 2 * kWarpgroupThreads;
constexpr int kWarps = kBoth / 32;

// Scratch holds each of these for every tile of queries and every head.
struct QuerySums {
  float4 fragments[kWarps][8][32];
};

struct QueryTerms {
  float log2_sum[kQueries];
  float mean[kQueries];  // of the gradient of a query's weights, under those weights
};

struct Params {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap grad_out;
  AttendBackwardArgs args;
  QuerySums* sums;
  QueryTerms* terms;
};

__global__ void __launch_bounds__(kBoth)
    begin_queries(AttendBackwardArgs args, QuerySums* sums, QueryTerms* terms) {
  constexpr int kLanes = kDim / kOctet;
  constexpr int kRowsAtOnce = kBoth / kLanes;
  const int heads = args.shape.heads;
  const int head = blockIdx.x % heads;
  const int thread = threadIdx.x;
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[blockIdx.x].fragments[thread / 32][i][thread % 32] = {};
#pragma unroll
  for (int pass = 0; pass < kQueries / kRowsAtOnce; ++pass) {
    const int query = pass * kRowsAtOnce + thread / kLanes;
    const int64_t wanted = int64_t{blockIdx.x} / heads * kQueries + query;
    const int64_t row = min(wanted, args.rows - 1);  // Jobs hide the rows past the end.
    const int64_t at = (row * heads + head) * kDim + thread % kLanes * kOctet;
    const Floats8 out = load_floats(args.out + at);
    const Floats8 grad = load_floats(args.grad_out + at);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) dot = fmaf(out[i], grad[i], dot);
    dot = sum_lanes<kLanes>(dot);
    if (thread % kLanes == 0) {
      terms[blockIdx.x].log2_sum[query] = kLog2E * args.log_sum_exp[head * args.rows + row];
      terms[blockIdx.x].mean[query] = dot;
    }
  }
}

__global__ void __launch_bounds__(kBoth)
    end_queries(AttendBackwardArgs args, const QuerySums* sums) {
  const int heads = args.shape.heads;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  uint32_t pairs[2][8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float4 four = sums[blockIdx.x].fragments[warp][i][lane];
    pairs[0][i] = pack_bf16(kScale * four.x, kScale * four.y);
    pairs[1][i] = pack_bf16(kScale * four.z, kScale * four.w);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t* own = pairs[i / 2] + i % 2 * 4;
    const uint4 octet = transpose_quad({own[0], own[1], own[2], own[3]});
    const int64_t row =
        int64_t{blockIdx.x} / heads * kQueries + warp % 4 * 16 + i / 2 * 8 + lane / 4;
    const int column = warp / 4 * 64 + i % 2 * 32 + lane % 4 * kOctet;
    if (row < args.rows) {
      store_octet(args.grad_q + (row * heads + blockIdx.x % heads) * kDim + column, octet);
    }
  }
}

// d[64, 64] (+)= a * b over 16 values of k, with a stored [k, 64] and b too.
__device__ __forceinline__ void multiply_transposed(float (&d)[32], uint64_t a, uint64_t b,
                                                    int add) {
  asm volatile(MINITE_WGMMA_TEXT("64k16.f32.bf16.bf16", 32, 34, "%32, %33, p, 1, 1, 1, 1")
               : MINITE_SUMS_32
               : "l"(a), "l"(b), "r"(add));
}

struct KeyBlock {
  static constexpr int kStages = 3;
  static constexpr int kKeyPanelBytes = kJobKeys * kTileRowBytes;
  static constexpr int kQueryPanelBytes = kQueries * kTileRowBytes;
  static constexpr int kStepBytes = 16 * kTileRowBytes;  // of an operand that is stored [k, 64]

  struct Memory {
    uint8_t keys[2][kKeyPanelBytes];
    uint8_t values[2][kKeyPanelBytes];
    uint8_t queries[kStages][2][kQueryPanelBytes];
    uint8_t grad_out[kStages][2][kQueryPanelBytes];
    uint8_t grad_scores[2][kKeyPanelBytes];  // Steps take turns, so one barrier a step suffices.
    QuerySums leaving;
    QueryTerms terms[kStages];
    Barrier keys_full;
    Barrier full[kStages];
    Barrier empty[kStages];
  };

  struct KeySums {
    float keys[kDim / 2];
    float values[kDim / 2];
  };

  struct Step {
    int stage;
    int turn;
    int first_row;
    QuerySums* sums;
  };

  const Params& params;
  Memory& memory;
  KeyJob job;
  int group;  // query heads to a KV head

  // From the last rows to the first, so that the jobs of one span read the same queries together.
  template <typename Visit>
  __device__ __forceinline__ void for_steps(Visit visit) const {
    RingPosition ring;
#pragma unroll 1
    for (int tile = (job.end_row - 1) / kQueries; tile >= job.first_row / kQueries; --tile) {
#pragma unroll 1
      for (int i = 0; i < group; ++i, ring.advance(kStages)) {
        const int head = blockIdx.y * group + i;
        visit(ring, tile * kQueries, head, tile * params.args.shape.heads + head);
      }
    }
  }

  __device__ __forceinline__ void load() const {
    memory.keys_full.arrive_expecting(sizeof memory.keys + sizeof memory.values);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = blockIdx.y * kDim + 64 * i;
      load_tile(memory.keys[i], params.k, job.first_key, column, memory.keys_full);
      load_tile(memory.values[i], params.v, job.first_key, column, memory.keys_full);
    }
    for_steps([&](RingPosition ring, int row, int head, int place) {
      Barrier& full = memory.full[ring.stage];
      memory.empty[ring.stage].wait(ring.phase ^ 1);
      full.arrive_expecting(4 * kQueryPanelBytes + sizeof(QueryTerms));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = head * kDim + 64 * i;
        load_tile(memory.queries[ring.stage][i], params.q, row, column, full);
        load_tile(memory.grad_out[ring.stage][i], params.grad_out, row, column, full);
      }
      load_bytes(&memory.terms[ring.stage], params.terms + place, sizeof(QueryTerms), full,
                 Reuse::kLikely);
    });
  }

  // The first of this thread's two keys. The other is eight further on.
  __device__ __forceinline__ int own_key() const {
    return job.first_key + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  }

  // Starts [keys, queries] = by_key * by_query', each of them two panels.
  static __device__ __forceinline__ void start_scores(float (&scores)[32], uint64_t by_key,
                                                      uint64_t by_query) {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      Wgmma<kQueries>::bf16(scores, advance_descriptor(by_key, i / 4 * kKeyPanelBytes + i % 4 * 32),
                            advance_descriptor(by_query, i / 4 * kQueryPanelBytes + i % 4 * 32),
                            i > 0);
    }
    wgmma_commit();
  }

  // Starts sums += [keys, queries] * by_query.
  static __device__ __forceinline__ void start_sums(float (&sums)[kDim / 2], const uint32_t* pairs,
                                                    const void* by_query) {
    const uint64_t rows = tile_descriptor(by_query, kQueryPanelBytes);
#pragma unroll
    for (int i = 0; i < kQueries / 16; ++i) {
      Wgmma<kDim>::bf16_registers<true>(sums, pairs + 4 * i,
                                        advance_descriptor(rows, i * kStepBytes), 1);
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void hide(float (&scores)[32], int first_row) const {
    const int first_column = first_row + 2 * (threadIdx.x % 4);
    const int end = job.end_row - first_column;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = own_key() + 8 * half;
      const int first = key < job.end_key ? key - first_column : kQueries;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < first || column >= end) scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
      }
    }
  }

  __device__ __forceinline__ void share(const uint32_t (&pairs)[16], int turn) const {
    const int lane = threadIdx.x % 32;
    const int row = threadIdx.x / 32 * 16 + lane % 16;
    const uint32_t start = shared_address(memory.grad_scores[turn]) + row * kTileRowBytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       start + 16 * ((2 * i + lane / 16) ^ (lane % 8))),
                   "r"(pairs[4 * i]), "r"(pairs[4 * i + 1]), "r"(pairs[4 * i + 2]),
                   "r"(pairs[4 * i + 3])
                   : "memory");
    }
    fence_async_copies();
    named_sync(1, kBoth);
  }

  // The copy engine does the additions, for each warp on its own.
  __device__ __forceinline__ void add_to(QuerySums& sums, const float (&part)[32]) const {
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    auto& own = memory.leaving.fragments[warp];
    wait_for_stores<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      own[i][lane] = {part[4 * i], part[4 * i + 1], part[4 * i + 2], part[4 * i + 3]};
    fence_async_copies();
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %3, 0;\n"
        "@p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; }" ::"l"(
            sums.fragments[warp]),
        "r"(shared_address(own)), "n"(sizeof own), "r"(lane)
        : "memory");
    commit_stores();
  }

  // Each stretch of arithmetic has a product running beside it.
  template <bool kMasked>
  __device__ __forceinline__ void take(const Step& step, int warpgroup, KeySums& sums) const {
    const auto pair_of = [&](const float* by_query, int i) {
      return reinterpret_cast<const float2*>(by_query)[i / 2 * 4 + threadIdx.x % 4];
    };
    const QueryTerms& terms = memory.terms[step.stage];
    const int own_rows = warpgroup * kKeyPanelBytes / 2;
    float weights[32];
    float grad[32];
    claim(weights);
    claim(grad);
    wgmma_begin();
    start_scores(weights, tile_descriptor(memory.keys[0] + own_rows),
                 tile_descriptor(memory.queries[step.stage]));
    start_scores(grad, tile_descriptor(memory.values[0] + own_rows),
                 tile_descriptor(memory.grad_out[step.stage]));
    wgmma_wait<1>();
    pin(weights);
    if constexpr (kMasked) hide(weights, step.first_row);
    uint32_t weight_pairs[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 log2_sum = pair_of(terms.log2_sum, i);
      weights[2 * i] = exp2_approx(fmaf(weights[2 * i], kScale * kLog2E, -log2_sum.x));
      weights[2 * i + 1] = exp2_approx(fmaf(weights[2 * i + 1], kScale * kLog2E, -log2_sum.y));
      weight_pairs[i] = pack_bf16(weights[2 * i], weights[2 * i + 1]);
    }
    pin(weight_pairs);
    wgmma_begin();
    start_sums(sums.values, weight_pairs, memory.grad_out[step.stage]);
    wgmma_wait<1>();
    pin(grad);
    uint32_t grad_pairs[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 mean = pair_of(terms.mean, i);
      grad_pairs[i] = pack_bf16(weights[2 * i] * (grad[2 * i] - mean.x),
                                weights[2 * i + 1] * (grad[2 * i + 1] - mean.y));
    }
    pin(grad_pairs);
    share(grad_pairs, step.turn);

    const uint64_t all_scores = tile_descriptor(memory.grad_scores[step.turn], kKeyPanelBytes);
    const uint64_t own_columns = tile_descriptor(memory.keys[warpgroup], kKeyPanelBytes);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kJobKeys / 16; ++i) {
      multiply_transposed(grad, advance_descriptor(all_scores, i * kStepBytes),
                          advance_descriptor(own_columns, i * kStepBytes), i > 0);
    }
    wgmma_commit();
    start_sums(sums.keys, grad_pairs, memory.queries[step.stage]);
    wgmma_wait<1>();
    pin(grad);
    add_to(*step.sums, grad);
    wgmma_wait<0>();
    pin(sums.keys);
    pin(sums.values);
  }

  __device__ __forceinline__ void add_rows(float* total, const float (&part)[kDim / 2],
                                           float scale) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t key = own_key() + 8 * half;
      if (key >= job.end_key) continue;
      auto* row = reinterpret_cast<float2*>(total + (key * gridDim.y + blockIdx.y) * kDim);
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        atomicAdd(row + 4 * i + threadIdx.x % 4,
                  {scale * part[4 * i + 2 * half], scale * part[4 * i + 2 * half + 1]});
      }
    }
  }

  __device__ __forceinline__ void multiply(int warpgroup) const {
    KeySums sums{};
    pin(sums.keys);
    pin(sums.values);
    memory.keys_full.wait(0);
    const bool all_keys = job.end_key - job.first_key == kJobKeys;
    int turn = 0;
    for_steps([&](RingPosition ring, int row, int, int place) {
      const Step step{ring.stage, turn, row, params.sums + place};
      memory.full[ring.stage].wait(ring.phase);
      if (all_keys && row >= job.end_key - 1 && row + kQueries <= job.end_row) {
        take<false>(step, warpgroup, sums);
      } else {
        take<true>(step, warpgroup, sums);
      }
      memory.empty[ring.stage].arrive_as_warp();
      turn ^= 1;
    });
    add_rows(params.args.grad_k, sums.keys, kScale);
    add_rows(params.args.grad_v, sums.values, 1);
    wait_for_stores<0>();
  }
};

__global__ void __launch_bounds__(kBoth + kWarpgroupThreads, 1)
    attend_backward_kernel(const __grid_constant__ Params params) {
  auto& memory = block_memory<KeyBlock::Memory>();
  if (threadIdx.x < KeyBlock::kStages) {
    memory.full[threadIdx.x].init(1);
    memory.empty[threadIdx.x].init(kWarps);
    if (threadIdx.x == 0) memory.keys_full.init(1);
    publish_barriers();
  }
  __syncthreads();
  const AttentionShape shape = params.args.shape;
  const KeyBlock kernel{params, memory, params.args.jobs[blockIdx.x], shape.heads / shape.kv_heads};
  const int warpgroup = uniform_index<kWarpgroupThreads>();
  if (warpgroup == 2) {
    keep_few_registers();
    if (threadIdx.x == kBoth) kernel.load();
  } else {
    take_many_registers();
    kernel.multiply(warpgroup);
  }
}

}  // namespace

void attend_backward(const AttendBackwardArgs& args, Stream stream) {
  const AttentionShape shape = args.shape;
  const auto map = [&](const Bf16* matrix, int heads, int tile_rows) {
    return tile_map(matrix, 2, args.rows, int64_t{heads} * kDim, tile_rows);
  };
  const int64_t places = ceil_div(args.rows, kQueries) * shape.heads;
  auto* sums = reinterpret_cast<QuerySums*>(args.scratch);
  const Params params{map(args.q, shape.heads, kQueries),
                      map(args.k, shape.kv_heads, kJobKeys),
                      map(args.v, shape.kv_heads, kJobKeys),
                      map(args.grad_out, shape.heads, kQueries),
                      args,
                      sums,
                      reinterpret_cast<QueryTerms*>(sums + places)};
  const LaunchShape by_place{.grid = dim3(places), .block = kBoth};
  const LaunchShape by_job{.grid = dim3(args.num_jobs, shape.kv_heads),
                           .block = kBoth + kWarpgroupThreads,
                           .shared_bytes = sizeof(KeyBlock::Memory)};
  launch("attend_backward", begin_queries, by_place, stream, args, sums, params.terms);
  launch("attend_backward", attend_backward_kernel, by_job, stream, params);
  launch("attend_backward", end_queries, by_place, stream, args, sums);
}

}  // namespace minite::cuda
