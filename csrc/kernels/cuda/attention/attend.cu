// Causal attention for whole sequences, on Hopper's warpgroup instructions.
//
// Blocks persist and draw jobs from a counter. A job is one head of 128 queries, placed by absolute
// position like the keys, so only its last tile needs a mask. One thread loads; two warpgroups take
// 64 queries each, and one runs its softmax while the other multiplies.
#include <atomic>

#include "kernels/cuda/attention/entries.h"
#include "kernels/cuda/attention/query_pair.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace minite::cuda {
namespace {

// Launches take counters in turn, so that those on different streams do not share one. Each launch
// leaves its counter at zero.
constexpr unsigned kCounters = 256;
__device__ int job_counters[kCounters];

struct Params {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  AttendArgs args;
  unsigned counter;
};

struct Job {
  int tiles;  // of keys; 0 when the work is done
  int head;
  int row;  // of the first of the 128 positions, which may lie before the sequence's first query
  int first_row;
  int end_row;
  int first_key;
};

// Walks the jobs in order: sequence by sequence, the longest jobs first.
struct JobList {
  const AttendArgs& args;
  int sequence = 0;
  int passed = 0;  // jobs of earlier sequences

  // `index` must not fall from call to call.
  __device__ Job find(int index) {
    const int heads = args.shape.heads;
    for (; sequence < args.sequences; ++sequence) {
      const int first_row = args.q_offsets[sequence];
      const int end_row = args.q_offsets[sequence + 1];
      const int first_key = args.k_offsets[sequence];
      const int keys = args.k_offsets[sequence + 1] - first_key;
      const int tiles = ceil_div(keys, kTileKeys);
      const int count =
          end_row > first_row ? tiles - (keys - (end_row - first_row)) / kTileKeys : 0;
      const int within = index - passed;
      if (within < count * heads) {
        // A long sequence goes one KV head at a time, which then stays in the L2 cache.
        const int together = tiles > 32 ? heads / args.shape.kv_heads : heads;
        const int rank = within / together;
        const int tile = tiles - 1 - rank % count;
        return {tile + 1,
                rank / count * together + within % together,
                end_row - keys + tile * kTileKeys,
                first_row,
                end_row,
                first_key};
      }
      passed += count * heads;
    }
    return {};
  }
};

template <int kDim>
struct Attend {
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kPanels = kDim / 64;
  static constexpr int kPanelBytes = kTileKeys * kTileRowBytes;
  static constexpr int kStages = 5;  // keys and values take turns
  using Tile = uint8_t[kPanels][kPanelBytes];

  struct Memory {
    Tile queries[2];
    Tile ring[kStages];
    Job jobs[2];
    Barrier job_full[2];
    Barrier job_empty[2];
    Barrier full[kStages];
    Barrier empty[kStages];
  };

  const Params& params;
  Memory& memory;

  static __device__ void load(Tile& tile, const CUtensorMap& map, int row, int head,
                              Barrier& full) {
    full.arrive_expecting(sizeof(Tile));
#pragma unroll
    for (int i = 0; i < kPanels; ++i) load_tile(tile[i], map, row, head * kDim + 64 * i, full);
  }

  __device__ void load_jobs() const {
    const AttentionShape shape = params.args.shape;
    int* counter = job_counters + params.counter;
    JobList list{params.args};
    RingPosition ring;
    for (RingPosition slot;; slot.advance(2)) {
      const int index = atomicAdd(counter, 1);
      const Job job = list.find(index);
      memory.job_empty[slot.stage].wait(slot.phase ^ 1);
      memory.jobs[slot.stage] = job;
      if (job.tiles == 0) {
        if (index == list.passed + static_cast<int>(gridDim.x) - 1) *counter = 0;
        memory.job_full[slot.stage].arrive();
        return;
      }
      load(memory.queries[slot.stage], params.q, job.row, job.head, memory.job_full[slot.stage]);
      const int kv_head = job.head / (shape.heads / shape.kv_heads);
#pragma unroll 1
      for (int i = 0; i < 2 * job.tiles; ++i, ring.advance(kStages)) {
        memory.empty[ring.stage].wait(ring.phase ^ 1);
        load(memory.ring[ring.stage], i % 2 == 0 ? params.k : params.v,
             job.first_key + i / 2 * kTileKeys, kv_head, memory.full[ring.stage]);
      }
    }
  }

  __device__ __forceinline__ void release(RingPosition& ring) const {
    if (threadIdx.x % 32 == 0) memory.empty[ring.stage].arrive();
    ring.advance(kStages);
  }

  __device__ __forceinline__ void run_jobs(int warpgroup) const {
    constexpr int kBoth = 2 * kWarpgroupThreads;
    // A turn on the tensor cores covers one tile's values and the next tile's scores.
    const auto take_turn = [&] { named_sync(1 + warpgroup, kBoth); };
    const auto pass_turn = [&] { named_arrive(2 - warpgroup, kBoth); };
    if (warpgroup == 1) pass_turn();
    RingPosition ring;
    for (RingPosition slot;; slot.advance(2)) {
      memory.job_full[slot.stage].wait(slot.phase);
      const int tiles = __shfl_sync(kAllLanes, memory.jobs[slot.stage].tiles, 0);
      if (tiles == 0) return;
      const uint64_t queries =
          tile_descriptor(memory.queries[slot.stage][0] + warpgroup * kPanelBytes / 2);
      QueryPair<kDim> sums;
      claim(sums.values);
#pragma unroll
      for (float& total : sums.totals) total = 0;
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile) {
        const bool fresh = starts_chunk(tile);
        float scores[64];
        memory.full[ring.stage].wait(ring.phase);
        const uint64_t keys = tile_descriptor(memory.ring[ring.stage]);
        const auto score = [&](auto meanwhile) {
          wgmma_begin();
#pragma unroll
          for (int i = 0; i < kDim / 16; ++i) {
            const int offset = i / 4 * (kPanelBytes / 16) + i % 4 * 2;
            Wgmma<kTileKeys>::bf16(scores, queries + offset, keys + offset, i > 0);
          }
          wgmma_commit();
          if (tile > 0) pass_turn();
          meanwhile();
          wgmma_wait<0>();
          pin(scores);
        };
        if (fresh && tile > 0) {
          score([&] {
            sums.merge_chunk();
            pin(sums.totals);
          });
        } else {
          score([] {});
        }
        release(ring);

        if (tile == tiles - 1) mask_later_keys(scores, first_query());
        uint32_t weights[32];
        sums.weigh(scores, weights);
        pin(weights);
        pin(sums.values);

        memory.full[ring.stage].wait(ring.phase);
        const uint64_t values = tile_descriptor(memory.ring[ring.stage], kPanelBytes);
        take_turn();
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < kTileKeys / 16; ++i) {
          Wgmma<kDim>::template bf16_registers<true>(sums.values, weights + 4 * i,
                                                     values + i * kTileRowBytes, i > 0 || !fresh);
        }
        wgmma_commit();
        if (tile == tiles - 1) pass_turn();
        wgmma_wait<0>();
        pin(sums.values);
        release(ring);
      }
      sums.merge_chunk();
      const Job job = memory.jobs[slot.stage];
      sums.store(params.args, job.head, job.row + first_query(), job.first_row, job.end_row);
      __syncwarp();
      if (threadIdx.x % 32 == 0) memory.job_empty[slot.stage].arrive();
    }
  }

  __device__ __forceinline__ void run() const {
    const int thread = threadIdx.x;
    constexpr int kWarps = 2 * kWarpgroupThreads / 32;
    if (thread < kStages) {
      memory.full[thread].init(1);
      memory.empty[thread].init(kWarps);
      if (thread < 2) {
        memory.job_full[thread].init(1);
        memory.job_empty[thread].init(kWarps);
      }
      publish_barriers();
    }
    __syncthreads();
    const int warpgroup = __shfl_sync(kAllLanes, thread / kWarpgroupThreads, 0);
    if (warpgroup == 2) {
      keep_few_registers();
      if (thread % kWarpgroupThreads == 0) load_jobs();
    } else {
      take_many_registers();
      run_jobs(warpgroup);
    }
  }
};

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    attend_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t attend_memory[];
  Kernel{params, *reinterpret_cast<typename Kernel::Memory*>(attend_memory)}.run();
}

template <typename Kernel>
void attend_with(const Params& params, Stream stream) {
  const LaunchShape shape{.grid = dim3(multiprocessors()),
                          .block = Kernel::kThreads,
                          .shared_bytes = sizeof(typename Kernel::Memory)};
  launch("attend", attend_kernel<Kernel>, shape, stream, params);
}

}  // namespace

void attend(const AttendArgs& args, Stream stream) {
  if (args.q_rows == 0) return;
  static std::atomic<unsigned> launches;
  const AttentionShape shape = args.shape;
  const auto map = [&](const Bf16* matrix, int64_t rows, int heads) {
    return tile_map(matrix, 2, rows, int64_t{heads} * shape.head_dim, kTileKeys);
  };
  const Params params{map(args.q, args.q_rows, shape.heads),
                      map(args.k, args.k_rows, shape.kv_heads),
                      map(args.v, args.k_rows, shape.kv_heads), args, launches++ % kCounters};
  (shape.head_dim == 64 ? attend_with<Attend<64>> : attend_with<Attend<128>>)(params, stream);
}

}  // namespace minite::cuda
