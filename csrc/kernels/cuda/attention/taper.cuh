// Shares a context among blocks so that the card stays busy until decoding ends.
//
// Equal runs of chunks leave a tail of a few long blocks: those of a last short wave, or those that
// rounding gave a long chunk more. One block reads an FP8 cache at a small part of the card's
// speed. So the blocks that start first take the long chunks at the context's end, and each later
// one takes less. The choice changes the time and never the bits.
#pragma once

#include <algorithm>

#include "kernels/cuda/attention/softmax.cuh"

namespace minite::cuda {

struct ChunkRun {
  int first;
  int end;
};

struct Taper {
  int slots;     // blocks that the card runs at once
  int contexts;  // one for each team of heads in each row that is not idle
  int work;      // the tiles of all contexts

  // The whole warp must call it.
  static __device__ __forceinline__ Taper of(const int32_t* positions, int rows, int teams,
                                             int slots) {
    int live = 0;
    int tiles = 0;
#pragma unroll 1
    for (int first = 0; first < rows; first += 128) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first + 32 * i + threadIdx.x % 32;
        const int position = row < rows ? positions[row] : -1;
        live += position < 0 ? 0 : 1;
        tiles += position < 0 ? 0 : position / kTileKeys + 1;
      }
    }
    return {slots, teams * __reduce_add_sync(kAllLanes, live),
            teams * __reduce_add_sync(kAllLanes, tiles)};
  }

  // The blocks to launch for each context, if the page table has room for `tiles`. About three
  // waves hold the runs; blocks without one end at once, but are not free.
  static int most_runs(int slots, int64_t contexts, int tiles) {
    const auto wanted = static_cast<int>((33 * slots + 5 * contexts) / (10 * contexts));
    return std::min(wanted, tiles > kShortTiles ? chunks_before(tiles) : 2);
  }

  // Whether it beats `equal_runs` for a context of `tiles`. Much work has many waves and a short
  // tail. Short chunks divide evenly, as do many long ones.
  __device__ __forceinline__ bool pays(int tiles, int equal_runs) const {
    if (work > 24 * slots || tiles > 12 * kLongChunkTiles) return false;
    if (equal_runs > 1) return tiles > kShortTiles;
    // Three quarters of the slots keep the memory busy. Merging costs what two tiles of each do.
    const int last_wave = (contexts - 1) % slots + 1;
    return tiles > 24 || tiles * (3 * slots - 4 * last_wave) > 9 * slots;
  }

  // About the chunks that are left after `taken` of `runs`; none after all. The first run has a
  // slot's share of the work, and each later one the same part of what is left.
  __device__ __forceinline__ int chunks_left(int tiles, int taken, int runs) const {
    const float kept = fmaxf(1.0F - __fdividef(work, slots * tiles), 0.3F);
    const int left = static_cast<int>(
        tiles * fminf(exp2_approx(taken * __log2f(kept)), __fdividef(runs - taken, runs)));
    return left < kShortTiles
               ? (left + kShortChunkTiles / 2) / kShortChunkTiles
               : kShortChunks + (left - kShortTiles + kLongChunkTiles / 2) / kLongChunkTiles;
  }

  // Run `index` of at most 32. Each takes a chunk at least, until none is left. The whole warp must
  // call it.
  __device__ __forceinline__ ChunkRun run(int tiles, int index, int runs) const {
    const int taken = threadIdx.x % 32 + 1;
    const int chunks = chunks_before(tiles);
    const int bound = min(chunks, chunks_left(tiles, taken, runs) + taken);
    const auto left_after = [&](int count) {
      return max(__reduce_min_sync(kAllLanes, taken <= count ? bound : chunks) - count, 0);
    };
    return {left_after(index + 1), left_after(index)};
  }
};

}  // namespace minite::cuda
