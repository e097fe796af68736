// Picks each token's experts, and sorts the choices by expert with a stable counting sort.
//
// A warp takes a run of tokens, and a block the runs of its warps. A choice's row is the sum of its
// rank in its warp, the counts of earlier warps and blocks, and its expert's offset. A batch that
// fits one block needs one launch.
#include "kernels/cuda/collective.cuh"
#include "kernels/cuda/routing/entries.h"
#include "kernels/cuda/warp.cuh"

namespace minite::cuda {
namespace {

constexpr int kWarps = 32;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kMaxBlocks = 128;  // each reads the counts of all
constexpr int kOneBlockTokens = 2 * kWarps;
static_assert(kMaxExperts <= kThreads && kMaxTopK <= kWarpLanes);

// Orders as experts are picked. It is never 0.
__device__ __forceinline__ uint32_t pick_key(float logit, int expert) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);  // -0 becomes +0
  const uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
  return (ordered & 0xFFFF0000U) | (0xFFFFU - expert);
}

// One token's logits: lane l has those of experts l, l + 32, ..., and -inf past the last.
template <int kPerLane>
struct TokenLogits {
  const RouteArgs& args;
  const Bf16* row;
  const int lane = threadIdx.x % kWarpLanes;
  float values[kPerLane];

  __device__ __forceinline__ TokenLogits(const RouteArgs& route, int64_t token)
      : args(route), row(route.logits + token * route.num_experts) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      values[i] = expert(i) < args.num_experts ? to_float(row[expert(i)]) : -INFINITY;
    }
  }

  __device__ __forceinline__ int expert(int i) const { return i * kWarpLanes + lane; }

  // Lane j gets the expert with the j-th largest logit.
  __device__ __forceinline__ int pick() const {
    uint32_t keys[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys[i] = expert(i) < args.num_experts ? pick_key(values[i], expert(i)) : 0;
    }
    uint32_t taken = 0;
    int picked = -1;
    for (int j = 0; j < args.top_k; ++j) {
      uint32_t best = 0;
#pragma unroll
      for (uint32_t& key : keys) {
        key = key == taken ? 0 : key;
        best = max(best, key);
      }
      taken = __reduce_max_sync(kAllLanes, best);
      if (lane == j) picked = static_cast<int>(0xFFFFU - (taken & 0xFFFFU));
    }
    return picked;
  }

  // The weight of each lane's expert. Lanes past the last choice have -1.
  __device__ __forceinline__ float weigh(int picked) const {
    const float own = picked >= 0 ? to_float(row[picked]) : -INFINITY;
    float largest = own;
    bool broken = false;
#pragma unroll
    for (const float value : values) {
      if (!args.normalize) largest = fmaxf(largest, value);
      broken = broken || isnan(value);
    }
    largest = across_warp(largest, [](float a, float b) { return fmaxf(a, b); });
    const float term = expf(own - largest);
    float sum = args.normalize ? term : 0.0F;
    if (!args.normalize) {
#pragma unroll
      for (const float value : values) sum += expf(value - largest);
    }
    return term / across_warp(broken ? NAN : sum, [](float a, float b) { return a + b; });
  }
};

// Replaces each expert's count by the sum of those before it. The first block publishes the result.
__device__ __forceinline__ void count_to_offsets(const RouteArgs& args, int* counts) {
  __syncthreads();
  if (threadIdx.x < kWarpLanes) {
    const int lane = threadIdx.x;
    int earlier = 0;
    for (int first = 0; first <= args.num_experts; first += kWarpLanes) {
      const int expert = first + lane;
      const int own = expert < args.num_experts ? counts[expert] : 0;
      const int sum = sum_up_to_lane(own);
      const int offset = earlier + sum - own;
      if (expert < args.num_experts) counts[expert] = offset;
      if (expert <= args.num_experts && blockIdx.x == 0) args.offsets[expert] = offset;
      earlier += __shfl_sync(kAllLanes, sum, kWarpLanes - 1);
    }
  }
  __syncthreads();
}

// Adds first[expert] + second[expert] to the rows of this warp's choices. Complete rows get their
// source.
__device__ __forceinline__ void shift_rows(const RouteArgs& args, int run, const int* first,
                                           const int* second, bool complete) {
  const int lane = threadIdx.x % kWarpLanes;
  if (lane >= args.top_k) return;
  const int64_t begin = (int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpLanes) * run;
  for (int64_t token = begin; token < min(begin + run, args.tokens); ++token) {
    const int64_t choice = token * args.top_k + lane;
    const int expert = args.experts[choice];
    const int row = args.rows[choice] + first[expert] + (complete ? second[expert] : 0);
    args.rows[choice] = row;
    if (complete) args.sources[row] = static_cast<int32_t>(token);
  }
}

template <int kPerLane>
__global__ void __launch_bounds__(kThreads)
    pick_and_rank(const __grid_constant__ RouteArgs args, int run) {
  extern __shared__ int counts[];  // [kWarps + 1, num_experts]: each warp's, then the block's
  release_dependents();
  const int lane = threadIdx.x % kWarpLanes;
  const int warp = threadIdx.x / kWarpLanes;
  int* own = counts + warp * args.num_experts;
  for (int expert = lane; expert < args.num_experts; expert += kWarpLanes) own[expert] = 0;
  wait_for_inputs();

  const bool chooses = lane < args.top_k;
  const int64_t begin = (int64_t{blockIdx.x} * kWarps + warp) * run;
  for (int64_t token = begin; token < min(begin + run, args.tokens); ++token) {
    const int64_t choice = token * args.top_k + lane;
    int expert = args.given && chooses ? args.experts[choice] : -1;
    if (args.logits != nullptr) {
      const TokenLogits<kPerLane> logits(args, token);
      if (!args.given) expert = logits.pick();
      const float weight = logits.weigh(expert);
      if (chooses) args.weights[choice] = weight;
      if (chooses && !args.given) args.experts[choice] = expert;
    }
    const unsigned same = __match_any_sync(kAllLanes, expert);
    __syncwarp();
    const int rank = chooses ? own[expert] + __popc(same & ((1U << lane) - 1)) : 0;
    __syncwarp();
    if (chooses) args.rows[choice] = rank;
    if (chooses && same >> lane == 1) own[expert] = rank + 1;
  }
  __syncthreads();

  int* totals = counts + kWarps * args.num_experts;
  if (const int expert = threadIdx.x; expert < args.num_experts) {
    constexpr int kAhead = 8;  // loads in flight together
    int sum = 0;
#pragma unroll 1
    for (int* first = counts + expert; first < totals; first += kAhead * args.num_experts) {
      int of_warp[kAhead];
#pragma unroll
      for (int w = 0; w < kAhead; ++w) of_warp[w] = first[w * args.num_experts];
#pragma unroll
      for (int w = 0; w < kAhead; ++w) {
        first[w * args.num_experts] = sum;
        sum += of_warp[w];
      }
    }
    totals[expert] = sum;
    static_cast<int*>(args.scratch)[blockIdx.x * args.num_experts + expert] = sum;
  }
  if (gridDim.x == 1) {
    count_to_offsets(args, totals);
  } else {
    __syncthreads();
  }
  shift_rows(args, run, own, totals, gridDim.x == 1);
}

__global__ void __launch_bounds__(kThreads) place(const __grid_constant__ RouteArgs args, int run) {
  __shared__ int earlier[kMaxExperts];
  __shared__ int totals[kMaxExperts];
  release_dependents();
  if (threadIdx.x < kMaxExperts) earlier[threadIdx.x] = totals[threadIdx.x] = 0;
  __syncthreads();
  wait_for_inputs();
  const unsigned expert = threadIdx.x % args.num_experts;
  const unsigned part = threadIdx.x / args.num_experts;
  const unsigned parts = kThreads / args.num_experts;
  if (part < parts) {
    int before = 0;
    int all = 0;
#pragma unroll 8
    for (unsigned block = part; block < gridDim.x; block += parts) {
      const int count = static_cast<const int*>(args.scratch)[block * args.num_experts + expert];
      before += block < blockIdx.x ? count : 0;
      all += count;
    }
    atomicAdd(earlier + expert, before);
    atomicAdd(totals + expert, all);
  }
  count_to_offsets(args, totals);
  shift_rows(args, run, earlier, totals, true);
}

}  // namespace

int64_t route_scratch_bytes(int32_t num_experts) {
  return int64_t{kMaxBlocks} * num_experts * int64_t{sizeof(int)};
}

void route(const RouteArgs& args, Stream stream) {
  const int64_t spread = args.tokens <= kOneBlockTokens ? kWarps : kWarps * kMaxBlocks;
  const int run = std::max(static_cast<int>(ceil_div(args.tokens, spread)), 1);
  const auto blocks = std::max(static_cast<unsigned>(ceil_div(args.tokens, kWarps * run)), 1U);
  launch("route",
         args.num_experts <= 4 * kWarpLanes ? pick_and_rank<4>
                                            : pick_and_rank<kMaxExperts / kWarpLanes>,
         {.grid = blocks,
          .block = kThreads,
          .shared_bytes = (kWarps + 1) * args.num_experts * sizeof(int),
          .overlap = true},
         stream, args, run);
  if (blocks == 1) return;
  launch("route", place, {.grid = blocks, .block = kThreads, .overlap = true}, stream, args, run);
}

}  // namespace minite::cuda
