// The row-wise step in front of a linear layer, fused with quantising its result.
//
// A thread keeps whole blocks of 16 in registers, so each value is read once and written once.

#include <algorithm>

#include "kernels/cuda/families.h"
#include "kernels/cuda/hopper/async.cuh"
#include "kernels/cuda/quantize_block.cuh"

namespace minite::cuda {
namespace {

constexpr int kMaxCluster = 8;

__device__ __forceinline__ float silu(float gate) {
  return gate * reciprocal_approx(1.0F + exp2_approx(gate * -kLog2E));
}

// How blocks divide rows. With few rows the wait for one row is all that counts.
enum class Mode : uint8_t {
  kWhole,     // a block takes a row
  kCluster,   // the blocks of a cluster each take a part of a row
  kQuarters,  // four blocks each run the step on the whole row, and quantise a quarter of it
};

constexpr int kQuarterThreads = 320;

struct Exchange {
  ExactScales table;
  float squares[32];    // of each warp
  uint32_t maxima[32];  // of each warp of the cluster
  Barrier delivered;
};

// A norm's threads follow from k alone, which fixes the order of its sum.
template <RowOp kOp, int kBlocks, Mode kMode>
struct Row {
  const PrepareArgs& args;
  Exchange& exchange;
  const bool live;  // false in a rehearsal, which touches no global memory
  const int64_t row = blockIdx.x;
  const unsigned part = kMode == Mode::kCluster ? blockIdx.y : 0;
  const unsigned parts = kMode == Mode::kCluster ? gridDim.y : 1;
  Block16 values[kBlocks] = {};

  __device__ int column(int i) const {
    return ((part * kBlocks + i) * blockDim.x + threadIdx.x) * kBlockSize;
  }

  __device__ bool inside(int i) const { return live && column(i) < args.k; }

  __device__ Block16 load(const Bf16* from, int i) const {
    return inside(i) ? Block16::load(from + column(i)) : Block16{};
  }

  __device__ void store(Bf16* matrix) const {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (inside(i) && (kMode != Mode::kQuarters || blockIdx.y == 0))
        values[i].store(matrix + row * args.k + column(i));
    }
  }

  __device__ void copy() {
    if (live) wait_for_inputs();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) values[i] = load(args.x + row * args.k, i);
  }

  __device__ void swiglu() {
    if (live) wait_for_inputs();
    Block16 up[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      values[i] = load(args.x + 2 * row * args.k, i);
      up[i] = load(args.x + (2 * row + 1) * args.k, i);
    }
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      values[i] = Block16::round([&](int j) { return silu(values[i][j]) * up[i][j]; });
    }
  }

  __device__ void norm() {
    Block16 gain[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) gain[i] = load(args.gain, i);
    copy();
    if (args.addend != nullptr) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const Block16 addend = load(args.addend + row * args.k, i);
        values[i] = Block16::round([&](int j) { return values[i][j] + addend[j]; });
      }
      store(args.sum);
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) squares += values[i].sum_of_squares();

    const unsigned lane = threadIdx.x % 32;
    squares = sum_lanes<32>(squares);
    if (lane == 0) exchange.squares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) squares += exchange.squares[warp];
    const float scale = rsqrtf(squares / static_cast<float>(args.k) + args.epsilon);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      values[i] = Block16::round([&](int j) { return (values[i][j] * scale) * gain[i][j]; });
    }
  }

  // Each warp leaves its largest magnitude with every block of the cluster.
  __device__ float amax() const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) bits = max(bits, values[i].magnitude_bits());
    bits = __reduce_max_sync(kAllLanes, bits);
    const unsigned lane = threadIdx.x % 32;
    const unsigned warps = blockDim.x / 32;
    uint32_t* slot = exchange.maxima + part * warps + threadIdx.x / 32;
    if (parts == 1) {
      if (lane == 0) *slot = bits;
      __syncthreads();
    } else if (live) {
#if __CUDA_ARCH__ >= 900
      if (lane < parts) send(bits, lane, slot, exchange.delivered);
      exchange.delivered.wait(0);
#endif
    }
    return __uint_as_float(
        __reduce_max_sync(kAllLanes, live && lane < parts * warps ? exchange.maxima[lane] : 0U));
  }

  __device__ void store_e4m3(int i, uint4 bytes) const {
    const int64_t padded = ceil_div(args.k, 64) * 64;
    bytes = transpose_quad(inside(i) ? bytes : uint4{});
    if (!live || column(i) >= padded) return;
    *reinterpret_cast<uint4*>(static_cast<uint8_t*>(args.operand.data) + row * padded + column(i)) =
        bytes;
  }

  __device__ void store_bf16(int i, const Block16& block) const {
    if (inside(i)) block.store(static_cast<Bf16*>(args.operand.data) + row * args.k + column(i));
  }

  // Stores the row's multiplier, and returns the amax that it stands for.
  __device__ float choose_amax(Rule rule, bool fp8) const {
    const float own = amax();
    const float used = live && args.amax != nullptr ? *args.amax : own;
    if (live && threadIdx.x == 0 && blockIdx.y == 0) {
      const float multiplier = fp8 ? fp8_multiplier(used) : outer_multiplier(rule, used);
      args.operand.multipliers[row] = own <= kFloatMax ? multiplier : own;
    }
    return used;
  }

  __device__ void quantize_quarter() const {
    __shared__ uint4 halves[2 * kQuarterThreads];
    halves[2 * threadIdx.x] = values[0].half(0);
    halves[2 * threadIdx.x + 1] = values[0].half(1);
    const OuterScale outer = outer_scale(Rule::kFp8Exact, choose_amax(Rule::kFp8Exact, false));
    const int word = blockIdx.y * blockDim.x + threadIdx.x;
    const uint32_t bytes =
        exchange.table.round_quarter(reinterpret_cast<const uint2*>(halves)[word], outer);
    const int64_t words = ceil_div(args.k, 64) * 16;
    if (!live || word >= words) return;
    // The place that store_e4m3() gives it.
    const int place = word / 16 * 16 + word % 4 * 4 + word / 4 % 4;
    static_cast<uint32_t*>(args.operand.data)[row * words + place] = 4 * word < args.k ? bytes : 0;
  }

  template <bool kUsual>
  __device__ void quantize(Widened widened) const {
    const Rule rule = kUsual ? Rule::kFp8Exact : args.format.rule;
    const bool fp8 = !kUsual && args.format.activations == NumberFormat::kFp8;
    const float used = choose_amax(rule, fp8);
    const OuterScale outer = outer_scale(rule, used);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const Block16& block = values[i];
      const bool narrow = kUsual || widened == Widened::kE4M3;
      if (fp8) {
        const float scale = fp8_encode_scale(used);
        const uint4 bytes = round_to_e4m3([&](int j) { return block[j] * scale; });
        narrow ? store_e4m3(i, bytes) : store_bf16(i, widen_e4m3(bytes));
        continue;
      }
      const Block16 rounded =
          with_signs(rule == Rule::kFp8Exact ? exchange.table.round(block, outer)
                                             : round_by_rule(rule, block, outer),
                     block);
      narrow ? store_e4m3(i, round_to_e4m3([&](int j) { return rounded[j]; }))
             : store_bf16(i, rounded);
    }
  }
};

// kUsual is the default recipe on Hopper, compiled apart so that it keeps to its registers.
// With kRehearse, a dry run draws the code into the caches while the kernel before still runs.
template <RowOp kOp, int kBlocks, bool kUsual, Mode kMode = Mode::kWhole, bool kRehearse = false>
__global__ void __launch_bounds__(1024)
    prepare_kernel(const __grid_constant__ PrepareArgs args, Widened widened) {
  __shared__ Exchange exchange;
  release_dependents();
  exchange.table.fill();
  const bool quantised = args.format.activations != NumberFormat::kBf16;
#if __CUDA_ARCH__ >= 900
  if (kMode == Mode::kCluster && quantised) {
    if (threadIdx.x == 0) {
      exchange.delivered.init(1);
      exchange.delivered.arrive_expecting(gridDim.y * blockDim.x / 32 * sizeof(uint32_t));
      publish_barriers();
    }
    cluster_sync();
  }
#endif
#pragma unroll 1
  for (int pass = kRehearse ? 0 : 1; pass < 2; ++pass) {
    Row<kOp, kBlocks, kMode> row{args, exchange, pass == 1};
    if constexpr (kOp == RowOp::kCopy) row.copy();
    if constexpr (kOp == RowOp::kNorm) row.norm();
    if constexpr (kOp == RowOp::kSwiGlu) row.swiglu();
    if (args.values != nullptr) row.store(args.values);
    if constexpr (kMode == Mode::kQuarters) {
      row.quantize_quarter();
    } else if (quantised) {
      row.template quantize<kUsual>(widened);
    }
    if (pass == 0) __syncthreads();
  }
}

template <RowOp kOp>
void prepare_with(const PrepareArgs& args, Widened widened, Stream stream) {
  const int warps = static_cast<int>(ceil_div(args.k, 32 * kBlockSize));
  if (warps > 64) {
    throw std::invalid_argument("the GPU kernels take rows of at most 32768 values, got " +
                                std::to_string(args.k) + "; run this layer on the CPU");
  }
  const auto run = [&](auto* kernel, int block_warps, int blocks = 1, int cluster = 1) {
    const LaunchShape shape{.grid = dim3(args.rows, blocks),
                            .block = dim3(32 * block_warps),
                            .cluster = dim3(1, cluster),
                            .overlap = true};
    launch("prepare", kernel, shape, stream, args, widened);
  };
  const bool exact = args.format.activations == NumberFormat::kNvfp4 && widened == Widened::kE4M3;
  const bool usual = exact || args.format.activations == NumberFormat::kBf16;
  const bool short_row = 32 * warps <= kQuarterThreads;
  const bool few = usual && compute_major() >= 9 && args.rows <= 32;
  if (few && exact && short_row && args.sum != args.x) {
    return run(prepare_kernel<kOp, 1, true, Mode::kQuarters, true>, warps, 4);
  }
  if (few && short_row) return run(prepare_kernel<kOp, 1, true, Mode::kWhole, true>, warps);
  if constexpr (kOp != RowOp::kNorm) {
    if (few && warps <= 4 * kMaxCluster) {
      const int parts = ceil_div(warps, 4);
      return run(prepare_kernel<kOp, 1, true, Mode::kCluster, true>, ceil_div(warps, parts), parts,
                 parts);
    }
  }
  // A thread with two blocks has more loads in flight, and half the threads fit beside a GEMM.
  if (short_row || (kOp != RowOp::kNorm && warps <= 32 && args.rows <= 256)) {
    return run(usual ? prepare_kernel<kOp, 1, true> : prepare_kernel<kOp, 1, false>, warps);
  }
  run(usual ? prepare_kernel<kOp, 2, true> : prepare_kernel<kOp, 2, false>, ceil_div(warps, 2));
}

}  // namespace

void prepare_rows(const PrepareArgs& args, Widened widened, Stream stream) {
  if (args.op == RowOp::kNorm) return prepare_with<RowOp::kNorm>(args, widened, stream);
  if (args.op == RowOp::kSwiGlu) return prepare_with<RowOp::kSwiGlu>(args, widened, stream);
  prepare_with<RowOp::kCopy>(args, widened, stream);
}

}  // namespace minite::cuda
