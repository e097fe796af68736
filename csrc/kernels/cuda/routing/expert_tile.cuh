// Shares a grouped GEMM's rows among tiles, with no pass over the counts beforehand.
//
// Expert e owns the slots from offsets[e] / tile rows + e on. That leaves it enough for its rows
// and at most one empty slot, and the host can tell the number of slots without the counts.
#pragma once

#include "kernels/cuda/collective.cuh"

namespace minite::cuda {

inline int64_t expert_slots(int64_t rows, int num_experts, int tile_rows) {
  return rows / tile_rows + num_experts;
}

struct ExpertTile {
  int expert;
  int first_row;
  int end_row;  // of the expert; the slot is empty unless it lies past first_row
};

// The whole warp must call it, with the same slot.
template <int kTileRows>
__device__ __forceinline__ ExpertTile find_expert_tile(const int32_t* offsets, int num_experts,
                                                       int slot) {
  int started = 0;
#pragma unroll 4
  for (int e = threadIdx.x % kWarpLanes; e < num_experts; e += kWarpLanes) {
    started += offsets[e] / kTileRows + e <= slot ? 1 : 0;
  }
  const int expert = __reduce_add_sync(kAllLanes, started) - 1;
  const int begin = offsets[expert];
  return {expert, begin + (slot - begin / kTileRows - expert) * kTileRows, offsets[expert + 1]};
}

}  // namespace minite::cuda
