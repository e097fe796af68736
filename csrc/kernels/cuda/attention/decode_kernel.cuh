// Attention for one new token a row, in one kernel with QK-norm, RoPE and the cache write.
//
// A block takes a run of chunks for the query heads of one KV head. Its four warps share a tile's
// keys for the scores, and its dimensions for the values. Where several blocks share a context, the
// last to finish merges the chunks in order.
//
// With kBulk, Hopper's copy engine brings whole pages into a ring of three tiles. Without, all
// threads copy into two tiles, which fit the shared memory of any card. The bits are the same.
//
// With kBulk and a 4-bit cache, a block that shares its context gives each warp whole chunks to
// stream, as far as they go round. A block that is alone does not: its sums stay out of memory.
//
// With kWindow, the tiles before the first that the token sees are skipped. Chunks keep their
// places, so the first may be cut short.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <algorithm>

#include "kernels/cuda/attention/decode_scratch.cuh"
#include "kernels/cuda/attention/decode_stream.cuh"
#include "kernels/cuda/attention/decode_tile.cuh"
#include "kernels/cuda/attention/entries.h"
#include "kernels/cuda/attention/rope.cuh"
#include "kernels/cuda/hopper/async.cuh"
#include "kernels/cuda/hopper/pace.cuh"

namespace minite::cuda::decoding {

inline constexpr int kThreads = 128;
inline constexpr int kMaxSplits = 32;
inline constexpr int kQueryRows = 8;  // of a product

struct Params {
  DecodeArgs args;
  Scratch scratch;
  int group;         // query heads for each KV head
  int teams;         // of a group
  int least_splits;  // of a context, to fill the card
  int page_cycles;   // the pace of early loads
};

template <KvFormat kFormat, int kDim, bool kBulk, bool kWindow>
struct Decode {
  using Tile = DecodeTile<kFormat, kDim>;
  using Turn = Rope<kDim>;
  static constexpr int kSlices = Tile::kSlices;
  static constexpr int kResident = kSlices == 1 ? 4 : 3;  // blocks on a multiprocessor
  // Query heads that one block serves. Its threads must also turn a key and a value.
  static constexpr int kTeamHeads = kQueryRows / kSlices;
  // A BF16 tile of two slices is 64 KiB, so it has no twin: other blocks fill its waits.
  static constexpr int kStages = kBulk ? 3 : 2 * sizeof(Tile) < kPortableSharedBytes ? 2 : 1;
  // A context is split further once each part keeps this many tiles: about equal bytes in each
  // format.
  static constexpr int kSplitTiles = 8 * Tile::kPerUnit;
  static constexpr int kLoadingWarp = 3;
  // Turns beyond the ring that go to the L2 cache early. BF16 ones would not stay there.
  static constexpr int kWarmTurns = kFormat == KvFormat::kBf16 ? 0 : 2;
  // Cycles that early loads leave to the projection's own.
  static constexpr int kEarlyDelay = 1000;
  static constexpr bool kHasScales = kFormat == KvFormat::kNvfp4;
  static constexpr bool kStreams = kBulk && kFormat == KvFormat::kNvfp4;
  using Pages = PageStream<kDim>;

  struct Memory {
    Tile ring[kStreams ? 4 : kStages];  // keys and values take turns; a stream has one to itself
    QueryOperands<kDim> queries;
    uint4 weights[4][32];  // for each quarter of a tile and each lane
    // Of keys and values, for each warp.
    uint4 scales[kHasScales ? 8 : 1][kHasScales ? Tile::kWideScales : 1];
    float4 parts[32];
    float4 largest[kQueryRows];
    Barrier full[kStages];
    Barrier streamed[4][Pages::kStages];
    Barrier arrived;  // the inputs
    bool finishes;
  };

  const Params& params;
  Memory& memory;
  const DecodeArgs& args = params.args;
  const int lane = threadIdx.x % 32;
  // The shuffle shows the assembler that a stream's addresses are the same in all lanes.
  const int warp = kStreams ? __shfl_sync(kAllLanes, threadIdx.x / 32, 0) : threadIdx.x / 32;
  const int row = blockIdx.y;
  const int position = args.input.positions[row];
  const int kv_head = blockIdx.x / params.teams;
  const int first_in_group = blockIdx.x % params.teams * kTeamHeads;
  const int first_head = kv_head * params.group + first_in_group;
  const int team_heads = min(kTeamHeads, params.group - first_in_group);
  const bool has_values = warp < kDim / 32;
  const bool has_output = has_values && lane / 4 < team_heads;

  const int all_tiles = position / kTileKeys + 1;
  const int all_chunks = chunks_before(all_tiles);
  const int first_key = kWindow ? first_visible(args.input.shape.window, position) : 0;
  const int hidden_tiles = first_key / kTileKeys;
  const int hidden_chunks = chunks_before(hidden_tiles + 1) - 1;
  const int seen_tiles = all_tiles - hidden_tiles;
  const int seen_chunks = all_chunks - hidden_chunks;
  const unsigned splits =
      min(gridDim.z, max(min(params.least_splits, seen_chunks), seen_tiles / kSplitTiles));
  const int first_chunk = kWindow && blockIdx.z == 0 ? hidden_chunks : border(blockIdx.z);
  const int end_chunk = border(blockIdx.z + 1);
  // Each warp streams `share` of the block's first tiles. All four work together on the others,
  // among which is the new token's.
  const int share =
      kStreams && !alone()
          ? stream_share(first_tile_of(first_chunk), min(first_tile_of(end_chunk), all_tiles - 1))
          : 0;
  const int first_tile =
      kWindow && blockIdx.z == 0 ? hidden_tiles : first_tile_of(first_chunk) + 4 * share;
  const int tiles = min(first_tile_of(end_chunk), all_tiles) - first_tile;

  CachedBlock<kFormat, kDim> fresh;  // the new key or value, in the lanes that made it

  ChunkSoftmax<kDim> chunk;
  MergedSoftmax merged;
  float values[kSlices][2][4] = {};
  float totals[kSlices][8] = {};

  __device__ __forceinline__ int border(unsigned split) const {
    return chunks_before(hidden_tiles + min(split, splits) * seen_tiles / splits);
  }

  // Turns count this block's tiles twice over: keys, then values. A lane loads one page of a turn.
  __device__ __forceinline__ int page_for(int turn) const {
    const int index = (first_tile + turn / 2) * 2 + lane % 2;
    const bool needed = turn < 2 * tiles && index <= position / kPageTokens;
    return needed ? args.page_table[row * args.max_pages + index] : -1;
  }

  __device__ __forceinline__ typename Tile::Page* piece(int page, bool is_values) const {
    return find_piece<kFormat, kDim>(args.cache, args.input.shape.kv_heads, page, kv_head,
                                     is_values);
  }

  __device__ __forceinline__ void load(int turn, int page) const {
    if (turn >= 2 * tiles) return;
    Barrier& full = memory.full[turn % kStages];
    if (page < 0) return full.arrive();
    full.arrive_expecting(sizeof(typename Tile::Page));
    load_bytes(memory.ring[turn % kStages].pages + lane % 2, piece(page, turn % 2 == 1),
               sizeof(typename Tile::Page), full, Reuse::kNone);
  }

  // As load() without the copy engine: the whole block copies both pages.
  __device__ __forceinline__ void copy(int turn) const {
    constexpr int kVectors = sizeof(typename Tile::Page) / sizeof(uint4);
    const int own_page = page_for(turn);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int page = __shfl_sync(kAllLanes, own_page, half);
      if (page < 0) break;
      auto* to = reinterpret_cast<uint4*>(memory.ring[turn % kStages].pages + half);
      const auto* from = reinterpret_cast<const uint4*>(piece(page, turn % 2 == 1));
      for (int i = threadIdx.x; i < kVectors; i += kThreads) copy_async(to + i, from + i, true);
    }
    __pipeline_commit();
  }

  // Lane i has page i of the block's keys and values. The first fill the ring, and the next few
  // go to the L2 cache.
  __device__ __forceinline__ void load_early(int page) const {
    Pace pace(kEarlyDelay);
#pragma unroll 1
    for (int i = 0; i < 2 * min(kStages + kWarmTurns, 2 * tiles); ++i) {
      pace.take_turn(params.page_cycles, [&] { return memory.arrived.has_passed(0); });
      if (lane != i) continue;
      if (i < 2 * kStages) {
        load(i / 2, page);
      } else if (page >= 0) {
        prefetch_bytes(piece(page, i / 2 % 2 == 1), sizeof(typename Tile::Page));
      }
    }
    __syncwarp();
  }

  // Runs of lanes take the team's queries, then the key, then the value.
  __device__ __forceinline__ int role() const {
    return static_cast<int>(threadIdx.x) / Turn::kLanes - kTeamHeads;
  }

  __device__ __forceinline__ void rotate() {
    const QkvArgs& input = args.input;
    const int head = role() < 0
                         ? first_head + min(role() + kTeamHeads, team_heads - 1)
                         : input.shape.heads + min(role(), 1) * input.shape.kv_heads + kv_head;
    const int first_page = page_for(lane / 2);
    const Turn rope(input, position);
    const Block16 gain = Turn::gain(input, head);
    const int page = args.page_table[row * args.max_pages + position / kPageTokens];
    if constexpr (kBulk) {
      __syncthreads();
      if (warp == kLoadingWarp) load_early(first_page);
    }
    if constexpr (kStreams) {
      if (tiles == 0) stream().start();
    }
    wait_for_inputs();
    if (kBulk && threadIdx.x == 0) memory.arrived.arrive();
    const Block16 turned = rope.turn(input, head, Turn::load(input, row, head), gain);
    if (role() < 0) {
      uint4* mine = memory.queries[threadIdx.x % Turn::kLanes] + 4 * (role() + kTeamHeads);
#pragma unroll
      for (int i = 0; i < 4; ++i) mine[i] = {turned.pairs[i], 0, turned.pairs[4 + i], 0};
    }
    __syncthreads();
    if (end_chunk == all_chunks && warp == kTeamHeads * Turn::kLanes / 32) {
      fresh.encode(turned);
      if (role() < 2 && first_in_group == 0)
        fresh.store(*piece(page, role() == 1), role() == 1, position % kPageTokens);
    }
  }

  // Without kBulk, the other stage is free once all threads are here, and the next turn takes it.
  __device__ __forceinline__ Tile& await(int turn) const {
    if constexpr (kBulk) {
      memory.full[turn % kStages].wait(turn / kStages % 2);
    } else if constexpr (kStages == 1) {
      __syncthreads();
      if (turn > 0) copy(turn);
      __pipeline_wait_prior(0);
      __syncthreads();
    } else {
      __pipeline_wait_prior(0);
      __syncthreads();
      copy(turn + 1);
    }
    return memory.ring[turn % kStages];
  }

  __device__ __forceinline__ uint4* scales(bool is_values) const {
    return memory.scales[kHasScales ? 2 * warp + is_values : 0];
  }

  // With one stage, the new key and the new value are each patched in when their tile has landed.
  __device__ __forceinline__ void patch_only_stage(bool is_values) const {
    if (role() == is_values) {
      fresh.store(memory.ring[0].pages[position % kTileKeys / kPageTokens], is_values,
                  position % kPageTokens);
    }
    __syncthreads();
  }

  // The last tile was loaded before the new token was written, so the token is patched in.
  template <bool kLast>
  __device__ __forceinline__ void run_tile(int tile) {
    const int turn = 2 * tile;
    const int refill = turn - 1 + kStages + lane / 2;
    const bool refills = kBulk && !kLast && warp == kLoadingWarp && lane < 4 && refill >= kStages;
    const int page = refills ? page_for(refill) : -1;
    const int tokens = position % kTileKeys + 1;
    Tile& keys = await(turn);
    if constexpr (kLast && kStages == 1) {
      patch_only_stage(false);
    } else if constexpr (kLast) {
      Tile& last_values = await(turn + 1);
      if (role() == 0 || role() == 1) {
        fresh.store((role() == 0 ? keys : last_values).pages[(tokens - 1) / kPageTokens],
                    role() == 1, position % kPageTokens);
      }
      __syncthreads();
    }

    float scores[8];
    keys.widen_scales(scales(false), false, warp);
    keys.score(scores, memory.queries, scales(false), warp);
    float largest = -INFINITY;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int key = 32 * warp + i / 2 * 8 + lane % 4 * 2 + i % 2;
      if (kLast && key >= tokens) scores[i] = -INFINITY;
      if (kWindow && key < first_key - (first_tile + tile) * kTileKeys) scores[i] = -INFINITY;
      largest = fmaxf(largest, scores[i]);
    }
    largest = max_over_quad(largest);
    if (lane % 4 == 0) reinterpret_cast<float*>(memory.largest + lane / 4)[warp] = largest;
    __syncthreads();
    if constexpr (kBulk) {
      if (refills) load(refill, page);
    }

    const float4 four = memory.largest[lane / 4];
    const float fade = chunk.raise(fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)));
    float part = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scores[i] = chunk.weight(scores[i]);
      part = i == 0 ? scores[0] : part + scores[i];
    }
    const Tile& cached = await(turn + 1);
    if constexpr (kLast && kStages == 1) patch_only_stage(true);
    cached.widen_scales(scales(true), true, warp);
    cached.apply_outer(scores, warp);
    memory.weights[warp][lane] = pack_bf16(scores);
    const float fades[2] = {__shfl_sync(kAllLanes, fade, lane % 4 * 8),
                            __shfl_sync(kAllLanes, fade, lane % 4 * 8 + 4)};
    reinterpret_cast<float*>(memory.parts + lane)[warp] = part;
    __syncthreads();

    chunk.add(fade, memory.parts[lane]);
    if (!has_values) return;
#pragma unroll
    for (int i = 0; i < 8 * kSlices; ++i) values[i / 8][i / 4 % 2][i % 4] *= fades[i % 2];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      if (kLast && 32 * quarter >= tokens) break;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        cached.template accumulate<kLast>(values[slice], memory.weights[quarter][lane],
                                          scales(true), quarter, 4 * slice + warp,
                                          tokens - 32 * quarter);
      }
    }
  }

  __device__ __forceinline__ float2* saved_softmax(int index) const {
    return params.scratch.softmax(row, first_head + lane / 4, index);
  }

  // Four of this thread's sums, which are eight for each slice.
  __device__ __forceinline__ float4* saved_values(int index, int four) const {
    float4* first =
        params.scratch.sums<kDim>(row, first_head + lane / 4, index) + 8 * warp + 2 * (lane % 4);
    return first + (four / 2 * 32 + four % 2);
  }

  __device__ __forceinline__ void merge(float2 softmax, const float4 (&fours)[2 * kSlices]) {
    const Blend blend = merged.absorb(softmax);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const float4 low = fours[2 * slice];
      const float4 high = fours[2 * slice + 1];
      const float eight[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) totals[slice][i] = blend(totals[slice][i], eight[i]);
    }
  }

  __device__ __forceinline__ bool alone() const { return end_chunk - first_chunk == seen_chunks; }

  // The sums go from the lanes of their dimensions to those of their queries, as in prefill.
  __device__ __forceinline__ void close_chunk(int index) {
    const float2 softmax = chunk.close();
    float4 fours[2 * kSlices];
#pragma unroll
    for (int j = 0; j < 2 * kSlices; ++j) {
      float(&sums)[4] = values[j / 2][j % 2];
      float own[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int from = (lane % 4 * 2 + i % 2) * 4 + lane / 8;
        const float even = __shfl_sync(kAllLanes, sums[i / 2 * 2], from);
        const float odd = __shfl_sync(kAllLanes, sums[i / 2 * 2 + 1], from);
        own[i] = lane / 4 % 2 ? odd : even;
      }
      fours[j] = {own[0], own[1], own[2], own[3]};
#pragma unroll
      for (float& sum : sums) sum = 0;
    }
    if (alone()) return merge(softmax, fours);
    if (!has_output) return;
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) *saved_values(index, i) = fours[i];
    if (warp == 0 && lane % 4 == 0) *saved_softmax(index) = softmax;
  }

  __device__ __forceinline__ int first_streamed() const { return first_tile - (4 - warp) * share; }

  __device__ __forceinline__ Pages stream() const {
    return {memory.ring[warp].pages,
            memory.streamed[warp],
            args.page_table + row * args.max_pages + 2 * first_streamed(),
            piece(0, false),
            args.input.shape.kv_heads,
            4 * share};
  }

  template <int kQueries>
  __device__ __forceinline__ void stream_chunks() const {
    Pages pages = stream();
#pragma unroll 1
    for (int tile = 0, index = chunks_before(first_streamed()); tile < share; ++index) {
      StreamedChunk<kDim, kQueries> sums(memory.queries, scales(false));
#pragma unroll 1
      do {
        pages.begin_tile(tile);
        sums.run_tile(pages, tile);
      } while (!starts_chunk(first_streamed() + ++tile));
      sums.close([&](int query, float2 softmax, const auto& dimensions) {
        if (query >= team_heads) return;
        if (lane < 4) *params.scratch.softmax(row, first_head + query, index) = softmax;
        // As in saved_values(), dimension 32a + 8b + 2c + d lies at 32a + 8c + 2b + d.
        float4* head = params.scratch.sums<kDim>(row, first_head + query, index);
        float* first = reinterpret_cast<float*>(head) + lane / 8 * 8 + lane / 4 % 2;
#pragma unroll
        for (int i = 0; i < kDim / 8; ++i) first[i / 4 * 32 + i % 4 * 2] = dimensions[i];
      });
    }
  }

  // The streams take over the ring from the block's other tiles, if it has any.
  __device__ __forceinline__ void run_streams() {
    if (tiles > 0) {
      fence_async_copies();
      __syncthreads();
      stream().start();
    }
    team_heads <= 4 ? stream_chunks<1>() : stream_chunks<2>();
    // Nothing has been merged yet. Saying so frees these registers for the streams.
    merged = {};
#pragma unroll
    for (float& total : totals[0]) total = 0;
  }

  // Whether this block was the last of those that share the context. If so, it has merged them all.
  __device__ __forceinline__ bool merge_saved() {
    __syncthreads();
    if (threadIdx.x == 0) {
      int* counter = params.scratch.counter(row, blockIdx.x);
      const int mine = end_chunk - first_chunk;
      int before = 0;
      asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(counter), "r"(mine)
                   : "memory");
      memory.finishes = before + mine == seen_chunks;
      if (before + mine == seen_chunks) *counter = 0;
    }
    __syncthreads();
    if (!memory.finishes) return false;
    constexpr int kAhead = 5;  // chunks whose loads are in flight together
    for (int first = hidden_chunks; has_output && first < all_chunks; first += kAhead) {
      float2 softmaxes[kAhead];
      float4 fours[kAhead][2 * kSlices];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int index = min(first + i, all_chunks - 1);
        softmaxes[i] = __ldcg(saved_softmax(index));
#pragma unroll
        for (int j = 0; j < 2 * kSlices; ++j) fours[i][j] = __ldcg(saved_values(index, j));
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i < all_chunks) merge(softmaxes[i], fours[i]);
      }
    }
    return true;
  }

  __device__ __forceinline__ void store(int slice, uint4 eight) const {
    if (!has_output) return;
    Bf16* out = args.out + (int64_t{row} * args.input.shape.heads + first_head + lane / 4) * kDim;
    reinterpret_cast<uint4*>(out + slice * kSliceDim<kDim>)[4 * warp + lane % 4] = eight;
  }

  __device__ __forceinline__ void run() {
    if (position < 0) {
      if (blockIdx.z > 0) return;
      wait_for_inputs();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) store(slice, {});
      return;
    }
    if (first_chunk == end_chunk) return;
    if constexpr (!kBulk) {
      copy(0);
    } else if (warp == kLoadingWarp) {
      if (lane < kStages) memory.full[lane].init(2);
      if (lane == 0) memory.arrived.init(1);
      if (kStreams && lane < 4 * Pages::kStages) memory.streamed[lane / 2][lane % 2].init(1);
      publish_barriers();
    }
    rotate();
    const int whole_tiles = tiles - (end_chunk == all_chunks ? 1 : 0);
    int index = share > 0 ? chunks_before(first_tile) : first_chunk;
#pragma unroll 1
    for (int tile = 0; tile < whole_tiles; ++tile) {
      run_tile<false>(tile);
      if (starts_chunk(first_tile + tile + 1)) close_chunk(index++);
    }
    if (whole_tiles < tiles) {
      run_tile<true>(whole_tiles);
      close_chunk(index);
    }
    if constexpr (kStreams) {
      if (share > 0) run_streams();
    }
    if (alone() || merge_saved()) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        store(slice, gather_output(merged, [&](int i) { return totals[slice][i]; }));
    }
  }
};

template <typename Kernel>
__global__ void __launch_bounds__(kThreads, Kernel::kResident)
    decode_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) uint8_t decode_memory[];
  release_dependents();
  Kernel{params, *reinterpret_cast<typename Kernel::Memory*>(decode_memory)}.run();
}

template <typename Kernel>
void launch_decode(const DecodeArgs& args, Stream stream) {
  const AttentionShape shape = args.input.shape;
  const int group = shape.heads / shape.kv_heads;
  const int teams = ceil_div(group, Kernel::kTeamHeads);
  int tiles = static_cast<int>(ceil_div(args.max_pages * kPageTokens, kTileKeys));
  if (shape.window > 0) tiles = std::min(tiles, shape.window / kTileKeys + 2);
  const int slots = Kernel::kResident * multiprocessors();
  const int64_t contexts = args.input.rows * shape.kv_heads * teams;
  const int least_splits =
      std::clamp(static_cast<int>(slots / contexts), 1, ceil_div(tiles, kShortChunkTiles));
  const int splits = std::min(std::max(least_splits, tiles / Kernel::kSplitTiles), kMaxSplits);
  const int page_cycles = turn_cycles(multiprocessors() * sizeof(typename Kernel::Tile::Page));
  const Params params{
      args, Scratch(args.scratch, shape, args.max_pages), group, teams, least_splits, page_cycles};
  const LaunchShape grid{.grid = dim3(shape.kv_heads * teams, args.input.rows, splits),
                         .block = kThreads,
                         .shared_bytes = sizeof(typename Kernel::Memory),
                         .overlap = true};
  launch("decode", decode_kernel<Kernel>, grid, stream, params);
}

template <bool kWindow>
void decode_on_any_card(const DecodeArgs& args, Stream stream) {
  if (args.input.rows == 0) return;
  with_layout(args.input.shape, [&]<KvFormat kFormat, int kDim>() {
    if constexpr (kWindow || kDim == kSliceDim<kDim>) {
      using Kernel = Decode<kFormat, kDim, /*kBulk=*/false, kWindow>;
      static_assert(sizeof(typename Kernel::Memory) <= kPortableSharedBytes);
      launch_decode<Kernel>(args, stream);
    } else {
      throw std::logic_error("decode: a head of two slices needs decode_windowed");
    }
  });
}

}  // namespace minite::cuda::decoding
