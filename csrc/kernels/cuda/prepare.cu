// The row-wise step in front of a linear layer, fused with quantising its result.
//
// A thread keeps whole blocks of 16 in registers, so each value is read once and written once.

#include <algorithm>

#include "kernels/cuda/families.h"
#include "kernels/cuda/hopper/async.cuh"
#include "kernels/cuda/quantize_block.cuh"
#include "kernels/cuda/tune.h"

namespace minite::cuda {
namespace {

constexpr int kMaxCluster = 8;

__device__ __forceinline__ float silu(float gate) {
  return gate * reciprocal_approx(1.0F + exp2_approx(gate * -kLog2E));
}

struct Exchange {
  ExactScales table;
  float squares[32];    // of each warp
  uint32_t maxima[32];  // of each warp of the cluster
  Barrier delivered;
};

// The blocks of a cluster share one row. A norm's row is never shared, and its threads follow from
// k alone, which fixes the order of its sum.
template <RowOp kOp, int kBlocks>
struct Row {
  const PrepareArgs& args;
  Exchange& exchange;
  const bool live;  // false in a rehearsal, which touches no global memory
  const int64_t row = blockIdx.x;
  Block16 values[kBlocks] = {};

  __device__ int column(int i) const {
    return ((blockIdx.y * kBlocks + i) * blockDim.x + threadIdx.x) * kBlockSize;
  }

  __device__ bool inside(int i) const { return live && column(i) < args.k; }

  __device__ Block16 load(const Bf16* from, int i) const {
    return inside(i) ? Block16::load(from + column(i)) : Block16{};
  }

  __device__ void store(Bf16* matrix) const {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (inside(i)) values[i].store(matrix + row * args.k + column(i));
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
    uint32_t* slot = exchange.maxima + blockIdx.y * warps + threadIdx.x / 32;
    if (gridDim.y == 1) {
      if (lane == 0) *slot = bits;
      __syncthreads();
    } else if (live) {
#if __CUDA_ARCH__ >= 900
      if (lane < gridDim.y) send(bits, lane, slot, exchange.delivered);
      exchange.delivered.wait(0);
#endif
    }
    return __uint_as_float(__reduce_max_sync(
        kAllLanes, live && lane < gridDim.y * warps ? exchange.maxima[lane] : 0U));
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

  template <bool kUsual>
  __device__ void quantize(Widened widened) const {
    const float own = amax();
    const float used = live && args.amax != nullptr ? *args.amax : own;
    const Rule rule = kUsual ? Rule::kFp8Exact : args.format.rule;
    const bool fp8 = !kUsual && args.format.activations == NumberFormat::kFp8;
    if (live && column(0) == 0) {
      const float multiplier = fp8 ? fp8_multiplier(used) : outer_multiplier(rule, used);
      args.operand.multipliers[row] = own <= kFloatMax ? multiplier : own;
    }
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
template <RowOp kOp, int kBlocks, bool kUsual, bool kRehearse = false>
__global__ void __launch_bounds__(1024)
    prepare_kernel(const __grid_constant__ PrepareArgs args, Widened widened) {
  __shared__ Exchange exchange;
  release_dependents();
  if (blockIdx.x >= args.rows) return;
  exchange.table.fill();
#if __CUDA_ARCH__ >= 900
  if (gridDim.y > 1 && args.format.activations != NumberFormat::kBf16) {
    if (threadIdx.x == 0) {
      exchange.delivered.init(1);
      exchange.delivered.arrive_expecting(gridDim.y * blockDim.x / 32 * sizeof(uint32_t));
      publish_barriers();
    }
    cluster_sync();
  }
#endif
  // While the kernel before it still runs, a rehearsal draws the code into the caches.
#pragma unroll 1
  for (int pass = kRehearse ? 0 : 1; pass < 2; ++pass) {
    Row<kOp, kBlocks> row{args, exchange, pass == 1};
    if constexpr (kOp == RowOp::kCopy) row.copy();
    if constexpr (kOp == RowOp::kNorm) row.norm();
    if constexpr (kOp == RowOp::kSwiGlu) row.swiglu();
    if (args.values != nullptr) row.store(args.values);
    if (args.format.activations != NumberFormat::kBf16) row.template quantize<kUsual>(widened);
    if (pass == 0) __syncthreads();
  }
}

template <RowOp kOp, int kBlocks>
void launch_prepare(const PrepareArgs& args, Widened widened, int64_t parts, Stream stream) {
  const bool usual = args.format.activations == NumberFormat::kBf16 ||
                     (args.format.activations == NumberFormat::kNvfp4 && widened == Widened::kE4M3);
  const int spread = parts == 1 && args.rows <= 128 ? TUNE("SPREAD", 1) : 1;
  const LaunchShape shape{.grid = dim3(ceil_div(args.rows, spread) * spread, parts),
                          .block = dim3(32 * ceil_div(args.k, 32 * kBlockSize * kBlocks * parts)),
                          .shared_bytes = args.rows <= 128 ? size_t(TUNE("PAD", 0)) * 1024 : 0,
                          .cluster = dim3(spread, parts),
                          .overlap = true};
  auto* kernel = usual ? prepare_kernel<kOp, kBlocks, true> : prepare_kernel<kOp, kBlocks, false>;
  if (usual && kBlocks == 1 && args.rows <= 128 && TUNE("REHEARSE", 1))
    kernel = prepare_kernel<kOp, 1, true, true>;
  launch("prepare", kernel, shape, stream, args, widened);
}

template <RowOp kOp>
void prepare_with(const PrepareArgs& args, Widened widened, Stream stream) {
  const int64_t warps = ceil_div(args.k, 32 * kBlockSize);
  // With few rows the wait for one row is all that counts, so several multiprocessors share it.
  const int64_t parts = ceil_div(warps, 4);
  if (kOp != RowOp::kNorm && parts >= TUNE("PARTS", 3) && parts <= kMaxCluster &&
      compute_major() >= 9 && args.rows <= TUNE("SHARE", 16)) {
    return launch_prepare<kOp, 1>(args, widened, parts, stream);
  }
  if (warps <= (kOp == RowOp::kNorm ? 10 : args.rows <= 256 ? 32 : TUNE("WARPS", 6)))
    return launch_prepare<kOp, 1>(args, widened, 1, stream);
  if (warps <= 64) return launch_prepare<kOp, 2>(args, widened, 1, stream);
  throw std::invalid_argument("the GPU kernels take rows of at most 32768 values, got " +
                              std::to_string(args.k) + "; run this layer on the CPU");
}

}  // namespace

void prepare_rows(const PrepareArgs& args, Widened widened, Stream stream) {
  if (args.op == RowOp::kNorm) return prepare_with<RowOp::kNorm>(args, widened, stream);
  if (args.op == RowOp::kSwiGlu) return prepare_with<RowOp::kSwiGlu>(args, widened, stream);
  prepare_with<RowOp::kCopy>(args, widened, stream);
}

}  // namespace minite::cuda
