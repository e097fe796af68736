// The FP8 backward GEMMs of experts. Unlike torch's, these write the weights' gradient as FP32,
// which saves a pass over all the experts.
#include "kernels/cuda/families.h"
#include "kernels/cuda/hopper/dense_weights.cuh"
#include "kernels/cuda/hopper/entries.h"
#include "kernels/cuda/hopper/tiled_gemm.cuh"

namespace minite::cuda {
namespace {

// A pair of blocks takes a square of one expert's gradient, and sums over that expert's rows. Each
// block has half of the square's output features, and loads half of its input features for both.
struct WeightGradient {
  static constexpr int kSide = 256;
  static constexpr int kHalf = kSide / 2;
  static constexpr int kStages = 4;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static_assert(kExpertColumnTile == kTileRowBytes);

  struct Memory {
    uint8_t values[kStages][kSide * kTileRowBytes];
    E4M3Weights::Tile grads[kStages][2];
    Barrier full[kStages];
    Barrier empty[kStages];
  };

  struct Params {
    CUtensorMap grad;
    CUtensorMap values;
    ExpertWeightGradientArgs args;
    int squares_across;
    int squares_each;
  };

  struct Square {
    int expert;
    int top;  // this block's first output feature
    int left;
    int first_column;
    int steps;
  };

  const Params& params;
  Memory& memory;

  __device__ __forceinline__ bool find(int round, Square& square) const {
    const int index = (round * gridDim.x + blockIdx.x) / 2;
    const int expert = index / params.squares_each;
    if (expert >= params.args.num_experts) return false;
    const int within = index % params.squares_each;
    const int first = expert == 0 ? 0 : params.args.ends[expert - 1];
    square = {expert,
              within / params.squares_across * kSide + static_cast<int>(blockIdx.x % 2) * kHalf,
              within % params.squares_across * kSide, first,
              (params.args.ends[expert] - first) / kTileRowBytes};
    return true;
  }

  __device__ void load() const {
    const int half = blockIdx.x % 2;
    RingPosition ring;
    Square square;
    for (int round = 0; find(round, square); ++round) {
#pragma unroll 1
      for (int step = 0; step < square.steps; ++step, ring.advance(kStages)) {
        const int column = square.first_column + step * kTileRowBytes;
        Barrier& full = memory.full[ring.stage];
        memory.empty[ring.stage].wait(ring.phase ^ 1);
        full.arrive_expecting(sizeof memory.values[0] + sizeof memory.grads[0]);
        load_tile_for_pair(memory.values[ring.stage] + half * kHalf * kTileRowBytes, params.values,
                           square.left + half * kHalf, column, full);
        load_tile(memory.grads[ring.stage], params.grad, square.top, column, full);
      }
    }
  }

  __device__ __forceinline__ void store(const float (&sums)[kSide / 2], const Square& square,
                                        int warpgroup, float scale) const {
    const ExpertWeightGradientArgs& args = params.args;
    const int thread = threadIdx.x % kWarpgroupThreads;
    const int top =
        square.top + warpgroup * kWarpgroupFeatures + thread / 32 * 16 + thread % 32 / 4;
    if (top >= args.n) return;  // n is a multiple of 16, so both of a thread's rows are in or out
    const int left = square.left + thread % 4 * 2;
    float* out = args.out + (square.expert * args.n + top) * args.k + left;
#pragma unroll
    for (int i = 0; i < kSide / 2; i += 2) {
      if (left + i / 4 * 8 >= args.k) break;
      auto* place = reinterpret_cast<float2*>(out + i / 2 % 2 * 8 * args.k + i / 4 * 8);
      const float2 pair{sums[i] * scale, sums[i + 1] * scale};
      // No other thread adds to this place: the atomic only saves waiting for a load.
      if (args.add) {
        atomicAdd(place, pair);
      } else {
        __stcs(place, pair);
      }
    }
  }

  __device__ void multiply(int warpgroup) const {
    const float scale = *params.args.grad_multiplier * *params.args.values_multiplier;
    RingPosition ring;
    Square square;
    for (int round = 0; find(round, square); ++round) {
      float sums[kSide / 2];
      claim(sums);
      int previous = 0;
      const auto release = [&](bool wanted) {
        memory.empty[previous].arrive_as_warp_in_pair(wanted);
      };
#pragma unroll 1
      for (int step = 0; step < square.steps; ++step, ring.advance(kStages)) {
        memory.full[ring.stage].wait(ring.phase);
        multiply_steps<E4M3Weights, kSide>(sums, &memory.grads[ring.stage][warpgroup], {},
                                           tile_descriptor(memory.values[ring.stage]), step > 0,
                                           [&] { release(step > 0); });
        previous = ring.stage;
      }
      wgmma_wait<0>();
      pin(sums);
      release(true);
      store(sums, square, warpgroup, scale);
    }
  }

  __device__ void run() const {
    const int thread = threadIdx.x;
    if (thread < kStages) {
      memory.full[thread].init(1);
      memory.empty[thread].init(2 * 2 * kWarpgroupThreads / 32);  // the warps of both blocks
      publish_barriers();
    }
    cluster_sync();
    const int warpgroup = uniform_index<kWarpgroupThreads>();
    if (warpgroup == 2) {
      keep_few_registers<40>();
      if (thread % kWarpgroupThreads == 0) load();
      __syncwarp();
      cluster_sync();
    } else {
      take_many_registers<40>();
      multiply(warpgroup);
      __syncwarp();
      // A block with nothing to store comes straight from release(). Only a barrier that orders
      // memory keeps its peer alive until that arrival has landed.
      cluster_sync();
    }
  }
};

__global__ void __launch_bounds__(WeightGradient::kThreads, 1)
    expert_weight_gradient(const __grid_constant__ WeightGradient::Params params) {
  WeightGradient{params, block_memory<WeightGradient::Memory>()}.run();
}

class HopperExpertGradients final : public ExpertGradientKernels {
 public:
  void input(const GroupedGemmArgs& args, Stream stream) const override {
    dispatch_grouped_gemm<E4M3Weights>(args, stream);
  }

  void weight(const ExpertWeightGradientArgs& args, Stream stream) const override {
    constexpr int kSide = WeightGradient::kSide;
    const auto across = static_cast<int>(ceil_div(args.k, kSide));
    const auto each = static_cast<int>(ceil_div(args.n, kSide)) * across;
    const WeightGradient::Params params{tile_map(args.grad, 1, args.n, args.columns, kSide / 2),
                                        tile_map(args.values, 1, args.k, args.columns, kSide / 2),
                                        args, across, each};
    const LaunchShape shape{
        .grid = dim3(2 * std::min(each * args.num_experts, multiprocessors() / 2)),
        .block = WeightGradient::kThreads,
        .shared_bytes = sizeof(WeightGradient::Memory),
        .cluster = 2};
    launch("expert_weight_gradient", expert_weight_gradient, shape, stream, params);
  }
};

}  // namespace

const ExpertGradientKernels& hopper_expert_gradients() {
  static const HopperExpertGradients kernels;
  return kernels;
}

}  // namespace minite::cuda
