// The second of decoding's three kernels, which reads the cache. Its blocks stay, and claim tasks
// until none is left.
//
// Each warp of a block has one job, and hands its results on through a ring of tiles that runs from
// one task into the next. One warp finds tasks and one loads their pages. Four turn a quarter of
// the keys each into weights, and the others add up 32 dimensions of the values each.
#pragma once

#include <algorithm>

#include "kernels/cuda/attention/decode_tasks.cuh"
#include "kernels/cuda/attention/decode_tile.cuh"
#include "kernels/cuda/hopper/async.cuh"

namespace minite::cuda::decoding {

// A team has at most 4 * kQueries heads.
template <KvFormat kFormat, int kDim, int kQueries>
struct Pipeline {
  using Tile = DecodeTile<kFormat, kDim>;
  using Page = typename Tile::Page;
  static constexpr int kWeighers = 4;
  static constexpr int kAdders = kDim / 32;
  static constexpr int kLoader = kWeighers + kAdders;
  static constexpr int kFinder = kLoader + 1;
  static constexpr int kThreads = 32 * (kFinder + 1);
  // Blocks on a multiprocessor. The more there is to widen for each byte, the more warps it takes.
  static constexpr int kResident = sizeof(Tile) < 16 * 1024 ? 3 : sizeof(Tile) < 32 * 1024 ? 2 : 1;
  // Beside fewer than three, the kernels before and after find room too.
  static constexpr int kRegisters = 112 - 16 * kResident;
  static constexpr int kStages = 3;
  // One for each tile in the ring, for the tile that waits to enter, and for the next task.
  static constexpr int kNotices = kStages + 2;
  static constexpr bool kHasScales = kFormat == KvFormat::kNvfp4;

  struct alignas(128) Stage {
    Tile keys;
    Tile values;
    Bf16 queries[4 * kQueries][kDim];  // with the first keys of each task but a block's first
    uint4 weights[kWeighers][32];      // as DecodeTile::accumulate() takes them
    float4 parts[32];                  // as ChunkSoftmax::add() takes them
    float4 largest[kMaxTeamHeads];
    float fades[kMaxTeamHeads];
    float tops[kMaxTeamHeads];
    Barrier keys_full, keys_free, values_full, values_free, weighed;
  };

  struct Notice {
    Task task;
    int2 pages[kMaxTaskTiles];
    Barrier posted;
  };

  struct Memory {
    Stage stages[kStages];
    Notice notices[kNotices];
    uint4 scales[kHasScales ? kLoader : 1][kHasScales ? Tile::kWideScales : 1];
    Barrier wanted;  // another task
  };
  static_assert(kResident * (sizeof(Memory) + 1024) <= 228 * 1024);

  const Job& job;
  Memory& memory;
  const DecodeArgs& args = job.args;
  const int lane = threadIdx.x % 32;
  // The shuffle shows the assembler that it is the same in all lanes.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);

  __device__ __forceinline__ uint4* scales() const { return memory.scales[kHasScales ? warp : 0]; }

  // The finder comes here from code of its own, which `__syncthreads` does not allow.
  static __device__ __forceinline__ void meet() {
    asm volatile("barrier.sync 0, %0;" ::"n"(kThreads) : "memory");
  }

  // A block's first task is its own, and needs neither the barriers nor the inputs to be found.
  __device__ __forceinline__ void find_tasks() const {
    TaskFinder finder(job);
    RingPosition board;
    unsigned index = blockIdx.x;
#pragma unroll 1
    for (unsigned count = 0;; ++count, board.advance(kNotices)) {
      const Task task = finder.find(index);
      Notice& notice = memory.notices[board.stage];
      if (lane == 0) notice.task = task;
      if (task.row >= 0 && lane < task.end_tile - task.first_tile) {
        // A last tile of one page gets it twice.
        const int32_t* table = args.page_table + task.row * args.max_pages;
        const int first = 2 * (task.first_tile + lane);
        notice.pages[lane] = {table[first], table[min(first + 1, task.position / kPageTokens)]};
      }
      __syncwarp();
      if (count == 0) meet();
      notice.posted.arrive_as_warp();
      if (task.row < 0) return;
      memory.wanted.wait(count % 2);
      if (count == 0) wait_for_inputs();
      if (lane == 0) index = atomicInc(job.scratch.claimed_tasks(), ~0U);
      index = gridDim.x + __shfl_sync(kAllLanes, index, 0);
    }
  }

  // Calls run(task, its pages, whether it is the block's first) for each task.
  template <typename Run>
  __device__ __forceinline__ void for_each_task(Run run) const {
    RingPosition board;
#pragma unroll 1
    for (bool first = true;; first = false, board.advance(kNotices)) {
      Notice& notice = memory.notices[board.stage];
      notice.posted.wait(board.phase);
      const Task task = notice.task;
      if (task.row < 0) return;
      run(task, notice.pages, first);
    }
  }

  static __device__ __forceinline__ void load_pages(Tile& tile, const Page* first,
                                                    const Page* second, Barrier& full) {
    load_bytes(tile.pages, first, sizeof(Page), full, Reuse::kNone);
    load_bytes(tile.pages + 1, second, sizeof(Page), full, Reuse::kNone);
  }

  // Few instructions matter here: one warp takes about ten cycles for each.
  __device__ __forceinline__ void load() const {
    RingPosition ring{.phase = 1};
    for_each_task([&](const Task& task, const int2* pages, bool first) {
      const auto piece = [&](int page) {
        return find_piece<kFormat, kDim>(args.cache, args.input.shape.kv_heads, page, task.kv_head,
                                         false);
      };
      const int tiles = task.end_tile - task.first_tile;
      // The tile of the new token must wait for it. For later tasks, the finder has waited.
      const int waiting_tile = first ? task.position / kTileKeys - task.first_tile : -1;
      const Bf16* queries = job.scratch.query<kDim>(task.row, task.first_head);
      uint32_t query_bytes = first ? 0 : task.heads * kDim * sizeof(Bf16);
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile, query_bytes = 0, ring.advance(kStages)) {
        const int2 both = pages[tile];
        const Page* keys[2] = {piece(both.x), piece(both.y)};
        Stage& stage = memory.stages[ring.stage];
        if (tile == waiting_tile) wait_for_inputs();
        stage.keys_free.wait(ring.phase);
        if (elected()) {
          stage.keys_full.arrive_expecting(sizeof(Tile) + query_bytes);
          load_pages(stage.keys, keys[0], keys[1], stage.keys_full);
          if (query_bytes > 0)
            load_bytes(stage.queries, queries, query_bytes, stage.keys_full, Reuse::kLikely);
          if (tile == tiles - 1) memory.wanted.arrive();
        }
        stage.values_free.wait(ring.phase);
        if (elected()) {
          stage.values_full.arrive_expecting(sizeof(Tile));
          load_pages(stage.values, keys[0] + 1, keys[1] + 1, stage.values_full);
        }
      }
    });
  }

  // The query in this lane's column of a product. Lane 4g + t gets the sums of t and t + 4.
  __device__ __forceinline__ int column() const { return lane / 8 + lane / 4 % 2 * 4; }

  // Lane 4g + t has keys g, g + 8, ... of the warp's quarter. Those after `last_key` are masked.
  __device__ __forceinline__ void weigh_tile(Stage& stage, uint32_t phase,
                                             const uint32_t (&queries)[kDim / 8],
                                             ChunkSoftmax<kDim> (&chunk)[kQueries],
                                             int last_key) const {
    float numbers[kQueries][4];
    stage.keys_full.wait(phase);
    stage.keys.widen_scales(scales(), false, warp);
    stage.keys.score_rows(numbers, queries, scales(), warp);
    stage.keys_free.arrive_as_warp();
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      float largest = -INFINITY;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (8 * i > last_key - 32 * warp - lane / 4) numbers[q][i] = -INFINITY;
        largest = fmaxf(largest, numbers[q][i]);
      }
#pragma unroll
      for (int step = 4; step < 32; step *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
      if (lane < 4) reinterpret_cast<float*>(stage.largest + 4 * q + lane)[warp] = largest;
    }
    named_sync(1, 32 * kWeighers);

    float fades[kQueries];
    float parts[kQueries];  // right where g is even
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const float4 four = stage.largest[4 * q + lane % 4];
      fades[q] = chunk[q].raise(fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float weight = numbers[q][i] = chunk[q].weight(numbers[q][i]);
        parts[q] = (i == 0 ? weight : parts[q] + weight) + __shfl_xor_sync(kAllLanes, weight, 4);
      }
    }
    // Once these values are here, the adders are done with the stage's last weights too.
    stage.values_full.wait(phase);
    stage.values.apply_outer_to_rows(numbers, warp);
    const auto operand = [&](int i) {
      return transpose_8x8(pack_bf16(numbers[0][i], kQueries == 2 ? numbers[kQueries - 1][i] : 0));
    };
    stage.weights[warp][4 * column() + lane % 4] = {operand(0), operand(1), operand(2), operand(3)};
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const int query = 4 * q + lane % 4;
      if (lane / 4 % 2 == 0)
        reinterpret_cast<float*>(stage.parts + 4 * query + lane / 8)[warp] = parts[q];
      if (warp == 0 && lane < 4) stage.fades[query] = fades[q], stage.tops[query] = chunk[q].top;
    }
    stage.weighed.arrive_as_warp();
  }

  __device__ __forceinline__ void weigh() const {
    RingPosition ring;
    wait_for_inputs();
    for_each_task([&](const Task& task, const int2*, bool first) {
      Stage& opening = memory.stages[ring.stage];
      if (!first) opening.keys_full.wait(ring.phase);
      const Bf16* from =
          first ? job.scratch.query<kDim>(task.row, task.first_head) : opening.queries[0];
      const auto* pairs = reinterpret_cast<const uint32_t*>(from + column() * kDim) + lane % 4;
      uint32_t queries[kDim / 8];
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) queries[i] = column() < task.heads ? pairs[4 * i] : 0;
      ChunkSoftmax<kDim> chunk[kQueries];
#pragma unroll 1
      for (int tile = task.first_tile; tile < task.end_tile; ++tile, ring.advance(kStages)) {
#pragma unroll
        for (ChunkSoftmax<kDim>& one : chunk) {
          if (starts_chunk(tile)) one = {};
        }
        weigh_tile(memory.stages[ring.stage], ring.phase, queries, chunk,
                   task.position - tile * kTileKeys);
      }
    });
  }

  // Lane 4g + t has the softmax of query g, but the sums of queries 2t and 2t + 1.
  __device__ __forceinline__ void add_tile(Stage& stage, uint32_t phase, ChunkSoftmax<kDim>& chunk,
                                           float (&sums)[2][4], int tokens) const {
    const int part = warp - kWeighers;
    stage.values_full.wait(phase);
    stage.values.widen_scales(scales(), true, part);
    stage.weighed.wait(phase);
    chunk.top = stage.tops[lane / 4];
    chunk.add(stage.fades[lane / 4], stage.parts[lane]);
    const float2 fades = reinterpret_cast<const float2*>(stage.fades)[lane % 4];
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] *= i % 2 == 0 ? fades.x : fades.y;
    const auto add_quarter = [&]<bool kPartial>(int quarter) {
      stage.values.template accumulate<kPartial>(sums, stage.weights[quarter][lane], scales(),
                                                 quarter, part, tokens - 32 * quarter);
    };
    if (tokens >= kTileKeys) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) add_quarter.template operator()<false>(quarter);
    } else {
#pragma unroll 1
      for (int quarter = 0; 32 * quarter < tokens; ++quarter)
        add_quarter.template operator()<true>(quarter);
    }
    stage.values_free.arrive_as_warp();
  }

  // A task's result takes the place of its last chunk. Dimension 32a + 8b + c lies at 32a + 4c + b.
  __device__ __forceinline__ void save(const Task& task, const MergedSoftmax& merged,
                                       const float (&totals)[2][4]) const {
    const int part = warp - kWeighers;
    const int place = chunks_before(task.end_tile) - 1;
    if (part == 0 && lane % 4 == 0 && lane / 4 < task.heads)
      *job.scratch.softmax(task.row, task.first_head + lane / 4, place) = {merged.top, merged.sum};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int query = lane % 4 * 2 + j;
      if (query >= task.heads) continue;
      job.scratch.sums<kDim>(task.row, task.first_head + query, place)[8 * part + lane / 4] = {
          totals[0][j], totals[0][2 + j], totals[1][j], totals[1][2 + j]};
    }
  }

  __device__ __forceinline__ void add() const {
    RingPosition ring;
    for_each_task([&](const Task& task, const int2*, bool) {
      ChunkSoftmax<kDim> chunk;
      MergedSoftmax merged;
      float sums[2][4] = {};
      // A context's totals start from 0. From -0, a later chunk keeps its bits for the last kernel.
      float totals[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) totals[i / 4][i % 4] = task.first_tile == 0 ? 0.0F : -0.0F;
#pragma unroll 1
      for (int tile = task.first_tile; tile < task.end_tile; ++tile, ring.advance(kStages)) {
        add_tile(memory.stages[ring.stage], ring.phase, chunk, sums,
                 task.position + 1 - tile * kTileKeys);
        if (!starts_chunk(tile + 1) && tile + 1 < task.end_tile) continue;
        const Blend own = merged.absorb(chunk.close());
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const int from = lane % 4 * 8 + 4 * j;
          const Blend blend{__shfl_sync(kAllLanes, own.earlier, from),
                            __shfl_sync(kAllLanes, own.chunk, from)};
#pragma unroll
          for (int i = j; i < 8; i += 2) {
            totals[i / 4][i % 4] = blend(totals[i / 4][i % 4], sums[i / 4][i % 4]);
            sums[i / 4][i % 4] = 0;
          }
        }
      }
      save(task, merged, totals);
    });
  }

  __device__ __forceinline__ void run() const {
    if (warp == kFinder) return find_tasks();
    if (threadIdx.x == 0) {
#pragma unroll
      for (Stage& stage : memory.stages) {
        stage.keys_full.init(1);
        stage.keys_free.init(kWeighers);
        stage.values_full.init(1);
        stage.values_free.init(kAdders);
        stage.weighed.init(kWeighers);
      }
#pragma unroll
      for (Notice& notice : memory.notices) notice.posted.init(1);
      memory.wanted.init(1);
      publish_barriers();
    }
    __syncwarp();
    meet();
    if (warp < kWeighers) return weigh();
    warp < kLoader ? add() : load();
  }
};

template <typename Kernel>
__global__ void __maxnreg__(Kernel::kRegisters)
    decode_pipeline_kernel(const __grid_constant__ Job job) {
  release_dependents();
  Kernel{job, block_memory<typename Kernel::Memory>()}.run();
}

}  // namespace minite::cuda::decoding
