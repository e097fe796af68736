// The compute-bound GEMM: 128 x 128 outputs a block, fed by a ring of asynchronous copies. It walks
// the segments that the few-row kernel gives to different warps.
#include <cuda_pipeline_primitives.h>

#include "kernels/cuda/tensor_core/product.cuh"

namespace minite::cuda::tensor_core {
namespace {

constexpr int kThreads = 256;
constexpr int kSide = 128;
constexpr int kStages = 3;
constexpr int kWide = 2;  // weight tiles of a warp
constexpr int kHigh = 8;  // activation tiles of a warp
constexpr int kWarpsAcross = kSide / (kWide * kTileN);
constexpr int kBandBlocks = 16;  // blocks down the rows that run together and share weights in L2
constexpr int kOutPitch = kSide + kOctet;

// 128 rows of one BF16 tile along K, in the order in which warps read them.
struct PlainStage {
  uint4 octets[kSide / kTileRows][2][kWarpLanes];

  // Swapping neighbouring rows in the second half keeps a row's eight copies in different banks.
  __device__ __forceinline__ static int slot(int lane, int half) { return lane ^ (4 * half); }

  __device__ __forceinline__ void fill(const Bf16* matrix, int64_t rows, int64_t k, int64_t top,
                                       int k_tile) {
    const int octet = threadIdx.x % 8;
    const int column = k_tile * kTileK + octet * kOctet;
    const bool inside = column < k;
#pragma unroll
    for (int i = 0; i < kSide * 8 / kThreads; ++i) {
      const int row = i * (kThreads / 8) + threadIdx.x / 8;
      copy_async(&octets[row / 8][octet / 4][slot(row % 8 * 4 + octet % 4, octet / 4)],
                 matrix + min(top + row, rows - 1) * k + (inside ? column : 0), inside);
    }
  }

  __device__ __forceinline__ uint4 read(int row_tile, int half) const {
    return octets[row_tile][half][slot(threadIdx.x % kWarpLanes, half)];
  }
};

struct PlainWeights {
  using Tile = PlainTile;
  PlainStage stage;

  __device__ __forceinline__ void fill(const Product& p, int64_t left, int k_tile) {
    stage.fill(static_cast<const Bf16*>(p.weight), p.n, p.k, left, k_tile);
  }

  __device__ __forceinline__ Tile read(int tile) const {
    return {{{stage.read(2 * tile, 0), stage.read(2 * tile + 1, 0)},
             {stage.read(2 * tile, 1), stage.read(2 * tile + 1, 1)}}};
  }
};

struct PackedWeights {
  using Tile = PackedTile;
  struct {
    uint4 codes[kWarpLanes];
    uint32_t scales[kWarpLanes / 2];
  } tiles[kSide / kTileN];

  // A warp copies a tile.
  __device__ __forceinline__ void fill(const Product& p, int64_t left, int k_tile) {
    static_assert(kSide / kTileN == kThreads / kWarpLanes);
    const int lane = threadIdx.x % kWarpLanes;
    const int warp = threadIdx.x / kWarpLanes;
    const uint8_t* from = packed_tile(p, left / kTileN + warp, k_tile) + lane * sizeof(uint4);
    copy_async(&tiles[warp].codes[lane], from, true);
    if (lane < 4) copy_async(&tiles[warp].scales[4 * lane], from + Tile::kCodeBytes, true);
  }

  __device__ __forceinline__ Tile read(int tile) const {
    const int lane = threadIdx.x % kWarpLanes;
    return {tiles[tile].codes[lane], tiles[tile].scales[lane / 2]};
  }
};

template <typename Weights>
union Shared {
  struct {
    Weights weights;
    PlainStage x;
  } ring[kStages];
  Bf16 out[kSide][kOutPitch];
};

using Sums = float[kWide][kHigh][4];

// A warp's first weight tile and first activation tile in the block.
__device__ __forceinline__ int first_n_tile() {
  return threadIdx.x / kWarpLanes % kWarpsAcross * kWide;
}
__device__ __forceinline__ int first_row_tile() {
  return threadIdx.x / kWarpLanes / kWarpsAcross * kHigh;
}

template <typename Weights>
__device__ __forceinline__ void multiply_stage(Sums& sums, const Weights& weights,
                                               const PlainStage& x) {
  static_assert(kWide == 2);
  const typename Weights::Tile tiles[kWide] = {weights.read(first_n_tile()),
                                               weights.read(first_n_tile() + 1)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const WeightFragment fragments[kWide] = {tiles[0].half(half), tiles[1].half(half)};
#pragma unroll
    for (int r = 0; r < kHigh; ++r) {
      const uint4 octet = x.read(first_row_tile() + r, half);
#pragma unroll
      for (int w = 0; w < kWide; ++w) multiply_half(sums[w][r], fragments[w], octet);
    }
  }
}

// Fragments run down the output's columns, so they go through shared memory to leave as rows.
__device__ __forceinline__ void write_out(const Product& p, const Sums& totals, float sum_factor,
                                          int64_t top, int64_t left,
                                          Bf16 (&staged)[kSide][kOutPitch]) {
  const int lane = threadIdx.x % kWarpLanes;
#pragma unroll
  for (int j = 0; j < 2 * kWide; ++j) {
    const int n = first_n_tile() * kTileN + j * 8 + lane / 4;
    const Column column(p, min(left + n, p.n - 1));
#pragma unroll
    for (int i = 0; i < 2 * kHigh; ++i) {
      const int row = (first_row_tile() + i / 2) * kTileRows + lane % 4 * 2 + i % 2;
      staged[row][n] = column.finish(totals[j / 2][i / 2][j % 2 * 2 + i % 2] * sum_factor,
                                     row_multiplier(p, min(top + row, p.rows - 1)));
    }
  }
  __syncthreads();
  const bool aligned = rows_are_aligned(p.out, p.n);
  const int n = threadIdx.x % (kSide / kOctet) * kOctet;
  if (left + n >= p.n) return;
  for (int row = threadIdx.x / (kSide / kOctet); row < kSide && top + row < p.rows;
       row += kThreads / (kSide / kOctet)) {
    Bf16* to = p.out + (top + row) * p.n + left + n;
    if (aligned) {
      store_octet(to, load_octet(&staged[row][n]));
    } else {
      for (int i = 0; i < kOctet && left + n + i < p.n; ++i) to[i] = staged[row][n + i];
    }
  }
}

template <typename Weights, typename Work>
__global__ void __launch_bounds__(kThreads, 1)
    many_rows(const __grid_constant__ Work work, unsigned row_blocks, unsigned n_blocks) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Weights>*>(memory);
  const unsigned band_top = blockIdx.x / (kBandBlocks * n_blocks) * kBandBlocks;
  const unsigned in_band = blockIdx.x % (kBandBlocks * n_blocks);
  const unsigned band_height = min(row_blocks - band_top, unsigned{kBandBlocks});
  const int64_t left = int64_t{in_band / band_height} * kSide;
  release_dependents();
  wait_for_inputs();
  int64_t top = 0;
  const Product& p = work.template enter<kSide>(band_top + in_band % band_height, top);
  if (top >= p.rows) return;

  // Commits a group even past the end, so that waiting can count groups.
  const auto fill = [&](int k_tile) {
    if (k_tile < p.k_tiles) {
      auto& stage = shared.ring[k_tile % kStages];
      stage.weights.fill(p, left, k_tile);
      stage.x.fill(p.activations(), p.rows, p.k, top, k_tile);
    }
    __pipeline_commit();
  };
  for (int k_tile = 0; k_tile < kStages - 1; ++k_tile) fill(k_tile);

  Sums totals = {};
  for (int k_tile = 0; k_tile < p.k_tiles;) {
    Sums sums = {};
#pragma unroll 1
    for (const int end = min(k_tile + p.segment_tiles, p.k_tiles); k_tile < end; ++k_tile) {
      __pipeline_wait_prior(kStages - 2);
      __syncthreads();  // this tile has landed, and all have finished with the stage filled next
      fill(k_tile + kStages - 1);
      const auto& stage = shared.ring[k_tile % kStages];
      multiply_stage(sums, stage.weights, stage.x);
    }
#pragma unroll
    for (int e = 0; e < kWide * kHigh * 4; ++e) {
      totals[e / 4 / kHigh][e / 4 % kHigh][e % 4] += sums[e / 4 / kHigh][e / 4 % kHigh][e % 4];
    }
  }
  __syncthreads();  // the output takes the ring's place
  write_out(p, totals, Weights::Tile::kSumFactor, top, left, shared.out);
}

template <typename Weights, typename Work>
void launch_for(const Work& p, Stream stream) {
  const unsigned row_blocks = p.row_blocks(kSide);
  const auto n_blocks = static_cast<unsigned>(ceil_div(p.n, kSide));
  launch("gemm", many_rows<Weights, Work>,
         {.grid = row_blocks * n_blocks,
          .block = kThreads,
          .shared_bytes = sizeof(Shared<Weights>),
          .overlap = true},
         stream, p, row_blocks, n_blocks);
}

}  // namespace

template <typename Work>
void multiply_many_rows(const Work& work, Stream stream) {
  if (work.format.weights == NumberFormat::kNvfp4) {
    launch_for<PackedWeights>(work, stream);
  } else {
    launch_for<PlainWeights>(work, stream);
  }
}

template void multiply_many_rows(const Product&, Stream);
template void multiply_many_rows(const GroupedProduct&, Stream);

}  // namespace minite::cuda::tensor_core
