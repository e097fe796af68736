// The FP8 backward GEMMs of experts, and of a single weight whose gradient is added to another.
// Unlike torch's, these write or add to the FP32 gradient themselves, which saves a pass over it.
#include "kernels/cuda/families.h"
#include "kernels/cuda/hopper/dense_weights.cuh"
#include "kernels/cuda/hopper/entries.h"
#include "kernels/cuda/hopper/tiled_gemm.cuh"

namespace minite::cuda {
namespace {

// A pair of blocks takes a square of one expert's gradient, and sums over that expert's rows. Each
// block has half of the square's output features, and loads half of its input features for both.
template <bool kAdds>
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
    int squares_down;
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
    const int each = params.squares_across * params.squares_down;
    const int expert = index / each;
    if (expert >= params.args.num_experts) return false;
    const int32_t* ends = params.args.ends;
    const int first = expert == 0 ? 0 : ends[expert - 1];
    const int end = ends == nullptr ? static_cast<int>(params.args.columns) : ends[expert];
    // The shorter side runs fastest, so the squares of a round share more of their operands.
    const bool wide = params.squares_across > params.squares_down;
    const int side = wide ? params.squares_down : params.squares_across;
    const int fast = index % each % side;
    const int slow = index % each / side;
    square = {expert, (wide ? fast : slow) * kSide + static_cast<int>(blockIdx.x % 2) * kHalf,
              (wide ? slow : fast) * kSide, first, ceil_div(end - first, kTileRowBytes)};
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

  // This thread's upper row of the gradient. n is a multiple of 16, so its lower one, eight on, is
  // inside the matrix just if this one is.
  static __device__ __forceinline__ int own_row(const Square& square) {
    return square.top + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  }

  __device__ __forceinline__ float* row_start(const Square& square) const {
    const ExpertWeightGradientArgs& args = params.args;
    return args.out + (square.expert * args.n + own_row(square)) * args.k + square.left;
  }

  __device__ __forceinline__ int columns_inside(const Square& square) const {
    return own_row(square) < params.args.n ? static_cast<int>(params.args.k) - square.left : 0;
  }

  __device__ __forceinline__ void store(const float (&sums)[kSide / 2], const Square& square,
                                        float scale) const {
    float* out = row_start(square) + threadIdx.x % 4 * 2;
    const int columns = columns_inside(square);
#pragma unroll
    for (int i = 0; i < kSide / 2; i += 2) {
      if (i / 4 * 8 >= columns) break;
      __stcs(reinterpret_cast<float2*>(out + i / 2 % 2 * 8 * params.args.k + i / 4 * 8),
             {sums[i] * scale, sums[i + 1] * scale});
    }
  }

  // A square's result waits in registers, and is added in chunks of 16 columns while the next
  // square is summed. Only BF16 leaves room for both; it rounds 16 times finer than the operands.
  struct Waiting {
    uint32_t pairs[kSide / 4];
    float* out;
    int columns;
  };

  __device__ __forceinline__ void hold(Waiting& waiting, const float (&sums)[kSide / 2],
                                       const Square& square, float scale) const {
#pragma unroll
    for (int i = 0; i < kSide / 4; ++i)
      waiting.pairs[i] = pack_bf16(sums[2 * i] * scale, sums[2 * i + 1] * scale);
    waiting.out = row_start(square) + threadIdx.x % 2 * 8 + threadIdx.x % 4 / 2 * 4;
    waiting.columns = columns_inside(square);
  }

  // Neighbouring lanes trade pairs, so that each has four columns in a row. No other thread adds to
  // them: the atomic only saves waiting for a load.
  __device__ __forceinline__ void add_chunk(const Waiting& waiting, int chunk) const {
    const bool odd = threadIdx.x % 2 == 1;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t left = waiting.pairs[4 * chunk + i];
      const uint32_t right = waiting.pairs[4 * chunk + 2 + i];
      const uint32_t taken = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      const uint32_t low = odd ? taken : left;
      const uint32_t high = odd ? right : taken;
      asm volatile(
          "{ .reg .pred p; setp.gt.s32 p, %5, %6;\n"
          "@p red.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(
              waiting.out + 8 * i * params.args.k + 16 * chunk),
          "f"(low_bf16(low)), "f"(high_bf16(low)), "f"(low_bf16(high)), "f"(high_bf16(high)),
          "r"(waiting.columns), "r"(16 * chunk));
    }
  }

  __device__ void multiply(int warpgroup) const {
    constexpr int kChunks = kAdds ? kSide / 16 : 1;
    const float scale = *params.args.grad_multiplier * *params.args.values_multiplier;
    RingPosition ring;
    Square square;
    Waiting waiting{};
    for (int round = 0; find(round, square); ++round) {
      float sums[kSide / 2];
      claim<kAdds>(sums);
      int previous = 0;
      const auto release = [&](bool wanted) {
        memory.empty[previous].arrive_as_warp_in_pair(wanted);
      };
      int step = 0;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll 1
        for (; step < ceil_div(square.steps * (chunk + 1), kChunks);
             ++step, ring.advance(kStages)) {
          memory.full[ring.stage].wait(ring.phase);
          multiply_steps<E4M3Weights, kSide>(sums, &memory.grads[ring.stage][warpgroup], {},
                                             tile_descriptor(memory.values[ring.stage]), step > 0,
                                             [&] { release(step > 0); });
          previous = ring.stage;
        }
        if constexpr (kAdds) add_chunk(waiting, chunk);
      }
      wgmma_wait<0>();
      pin(sums);
      release(true);
      kAdds ? hold(waiting, sums, square, scale) : store(sums, square, scale);
    }
    if constexpr (kAdds) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) add_chunk(waiting, chunk);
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

template <typename Gemm>
__global__ void __launch_bounds__(Gemm::kThreads, 1)
    weight_gradient_kernel(const __grid_constant__ typename Gemm::Params params) {
  Gemm{params, block_memory<typename Gemm::Memory>()}.run();
}

template <typename Gemm>
void weight_gradient(const ExpertWeightGradientArgs& args, Stream stream) {
  const auto across = static_cast<int>(ceil_div(args.k, Gemm::kSide));
  const auto down = static_cast<int>(ceil_div(args.n, Gemm::kSide));
  const typename Gemm::Params params{tile_map(args.grad, 1, args.n, args.columns, Gemm::kHalf),
                                     tile_map(args.values, 1, args.k, args.columns, Gemm::kHalf),
                                     args, across, down};
  const LaunchShape shape{
      .grid = dim3(2 * std::min(across * down * args.num_experts, multiprocessors() / 2)),
      .block = Gemm::kThreads,
      .shared_bytes = sizeof(typename Gemm::Memory),
      .cluster = 2};
  launch("weight_gradient", weight_gradient_kernel<Gemm>, shape, stream, params);
}

class HopperExpertGradients final : public ExpertGradientKernels {
 public:
  void input(const GroupedGemmArgs& args, Stream stream) const override {
    dispatch_grouped_gemm<E4M3Weights>(args, stream);
  }

  void weight(const ExpertWeightGradientArgs& args, Stream stream) const override {
    args.add ? weight_gradient<WeightGradient<true>>(args, stream)
             : weight_gradient<WeightGradient<false>>(args, stream);
  }
};

}  // namespace

const ExpertGradientKernels& hopper_expert_gradients() {
  static const HopperExpertGradients kernels;
  return kernels;
}

}  // namespace minite::cuda
