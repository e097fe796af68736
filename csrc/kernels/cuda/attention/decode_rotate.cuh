// The first of decoding's three kernels: QK-norm, RoPE and the cache write for the new tokens.
//
// It waits beside the projection, which leaves the memory mostly idle. A spare warp uses that time
// to bring pages into the L2 cache.
#pragma once

#include "kernels/cuda/attention/decode_tasks.cuh"
#include "kernels/cuda/attention/page.cuh"
#include "kernels/cuda/attention/rope.cuh"
#include "kernels/cuda/hopper/async.cuh"
#include "kernels/cuda/hopper/pace.cuh"

namespace minite::cuda::decoding {

inline constexpr int kRotatingThreads = 128;

// Each of the first `blocks` fetches a piece of a page every `cycles`, for at most `turns`.
struct Warming {
  int blocks;
  int turns;
  int cycles;
};

// The pieces lie scattered over all contexts. Were they the first to be read, the memory would idle
// while they are.
template <typename Page>
__device__ __forceinline__ void warm_pages(const Job& job, Warming warming, Barrier& arrived) {
  constexpr uint32_t kGoldenRatio = 0x9E3779B9;  // its multiples spread evenly, however few
  const DecodeArgs& args = job.args;
  const int lane = threadIdx.x % 32;
  const unsigned page_pieces = 2 * args.input.shape.kv_heads;
  Pace pace(warming.cycles * blockIdx.x / warming.blocks);
  unsigned rows = 1;
  for (int row = lane; row < args.input.rows; row += 32) {
    if (job.position(row) >= 0) rows = row + 1;
  }
  rows = __reduce_max_sync(kAllLanes, rows);
#pragma unroll 1
  for (int first = 0; first < warming.turns; first += 32) {
    const unsigned index = (first + lane) * warming.blocks + blockIdx.x;
    const int row = index % rows;
    const unsigned pieces = job.position(row) / kPageTokens * page_pieces;
    const unsigned piece = __umulhi(index / rows * kGoldenRatio, pieces);
    const int64_t page = args.page_table[row * args.max_pages + piece / page_pieces];
    const Page* from = static_cast<Page*>(args.cache) + page * page_pieces + piece % page_pieces;
#pragma unroll 1
    for (int i = 0; i < min(32, warming.turns - first); ++i) {
      pace.take_turn(warming.cycles, [&] { return arrived.has_passed(0); });
      if (__any_sync(kAllLanes, arrived.has_passed(0))) return;
      if (lane == i && index / rows < pieces) prefetch_bytes(from, sizeof(Page));
    }
  }
}

// A run of lanes takes one head of one row.
template <KvFormat kFormat, int kDim>
__global__ void __maxnreg__(96)
    decode_rotate_kernel(const __grid_constant__ Job job, Warming warming) {
  using Turn = Rope<kDim>;
  __shared__ Barrier arrived;
  release_dependents();
  if (threadIdx.x == 0) arrived.init(1);
  __syncthreads();
  if (threadIdx.x >= kRotatingThreads) {
    if (blockIdx.x < warming.blocks) warm_pages<Piece<kFormat, kDim>>(job, warming, arrived);
    return;
  }
  const DecodeArgs& args = job.args;
  const AttentionShape shape = args.input.shape;
  const unsigned index = (blockIdx.x * kRotatingThreads + threadIdx.x) / Turn::kLanes;
  const int row = index / (shape.heads + 2 * shape.kv_heads);
  const int head = index % (shape.heads + 2 * shape.kv_heads);
  const int position = job.position(row);
  const bool live = position >= 0;
  const Turn rope(args.input, max(position, 0));
  const Block16 gain = Turn::gain(args.input, head);
  const int page = live ? args.page_table[row * args.max_pages + position / kPageTokens] : 0;
  wait_for_inputs();
  const Block16 x = live ? Turn::load(args.input, row, head) : Block16{};
  if (threadIdx.x == 0) arrived.arrive();
  if (threadIdx.x == 0 && blockIdx.x == 0) *job.scratch.claimed_tasks() = 0;
  const Block16 turned = rope.turn(args.input, head, x, gain);
  if (live && head < shape.heads) turned.store(job.scratch.query<kDim>(row, head) + Turn::column());

  const bool cached = live && head >= shape.heads;
  if (!__any_sync(kAllLanes, cached)) return;
  CachedBlock<kFormat, kDim> fresh;
  fresh.encode(turned);
  if (!cached) return;
  const bool is_values = head >= shape.heads + shape.kv_heads;
  const int kv_head = head - shape.heads - (is_values ? shape.kv_heads : 0);
  fresh.store(*find_piece<kFormat, kDim>(args.cache, shape.kv_heads, page, kv_head, is_values),
              is_values, position % kPageTokens);
}

template <KvFormat kFormat, int kDim>
void launch_rotate(const Job& job, Stream stream) {
  const AttentionShape shape = job.args.input.shape;
  const int blocks = multiprocessors();
  const int turn_bytes = blocks * sizeof(Piece<kFormat, kDim>);
  // The projection needs some of the bandwidth for its weights.
  const Warming warming{blocks, device_attribute(cudaDevAttrL2CacheSize) / 2 / turn_bytes,
                        turn_cycles(turn_bytes) * 5 / 4};
  const int64_t threads =
      job.args.input.rows * (shape.heads + 2 * shape.kv_heads) * Rope<kDim>::kLanes;
  launch("decode", decode_rotate_kernel<kFormat, kDim>,
         {.grid = dim3(std::max<int64_t>(blocks, ceil_div(threads, kRotatingThreads))),
          .block = kRotatingThreads + 32,
          .overlap = true,
          .leaves_room = true},
         stream, job, warming);
}

}  // namespace minite::cuda::decoding
