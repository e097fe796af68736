// The row-wise step in front of a linear layer, fused with quantising its result.
//
// A thread keeps whole blocks of 16 in registers, so each value is read once and written once.

#include "kernels/cuda/prepare/quantize_block.cuh"
#include "kernels/cuda/prepare/steps.cuh"

namespace minite::cuda {
namespace {

struct Exchange {
  ExactScales table;
  RowSquares squares;
  uint32_t maxima[32];  // of each warp
};

// What a kernel is compiled for. The narrower its job, the fewer its registers and instructions.
enum class Job : uint8_t {
  kAny,
  kUsual,    // what Hopper's GEMMs take
  kOwnAmax,  // of that, NVFP4 by each row's own amax, in rows that need no padding
};

// A block takes a row, or a part of one that needs no sum and no amax. A norm's threads follow from
// k alone, which fixes the order of its sum.
template <RowOp kOp, int kBlocks>
struct Row {
  const PrepareArgs& args;
  Exchange& exchange;
  const bool live;  // false in a rehearsal, which touches no global memory
  const int64_t row = blockIdx.x;
  const int k = static_cast<int>(args.k);
  Block16 values[kBlocks] = {};

  __device__ int column(int i) const {
    return ((blockIdx.y * kBlocks + i) * blockDim.x + threadIdx.x) * kBlockSize;
  }

  __device__ bool inside(int i) const { return live && column(i) < k; }

  __device__ Block16 load(const Bf16* from, int i) const {
    return inside(i) ? Block16::load(from + column(i)) : Block16{};
  }

  __device__ void store(Bf16* matrix) const {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (inside(i)) values[i].store(matrix + row * k + column(i));
    }
  }

  __device__ void copy() {
    if (live) wait_for_inputs();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) values[i] = load(args.x + row * k, i);
  }

  __device__ void gate() {
    if (live) wait_for_inputs();
    Block16 up[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      values[i] = load(args.x + 2 * row * k, i);
      up[i] = load(args.x + (2 * row + 1) * k, i);
    }
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if constexpr (kOp == RowOp::kSwiGlu) values[i].combine(up[i], swiglu_pair);
      if constexpr (kOp == RowOp::kGeGlu) values[i].combine(up[i], geglu_pair);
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
        values[i].combine(load(args.addend + row * k, i), add_pair);
      }
      store(args.sum);
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) squares += values[i].sum_of_squares();

    exchange.squares.add(squares);
    __syncthreads();
    const float scale = exchange.squares.scale(RowSquares::per_value(args), args.epsilon);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      values[i].combine(gain[i], [&](uint32_t x, uint32_t g) { return norm_pair(x, g, scale); });
  }

  __device__ float amax() const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) bits = max(bits, values[i].magnitude_bits());
    bits = __reduce_max_sync(kAllLanes, bits);
    const unsigned lane = threadIdx.x % 32;
    if (lane == 0) exchange.maxima[threadIdx.x / 32] = bits;
    __syncthreads();
    return __uint_as_float(
        __reduce_max_sync(kAllLanes, lane < blockDim.x / 32 ? exchange.maxima[lane] : 0U));
  }

  __device__ void store_e4m3(int i, uint4 bytes) const {
    const int padded = ceil_div(k, 64) * 64;
    bytes = transpose_quad(inside(i) ? bytes : uint4{});
    if (!live || column(i) >= padded) return;
    *reinterpret_cast<uint4*>(static_cast<uint8_t*>(args.operand.data) + row * padded + column(i)) =
        bytes;
  }

  __device__ void store_bf16(int i, const Block16& block) const {
    if (inside(i)) block.store(static_cast<Bf16*>(args.operand.data) + row * k + column(i));
  }

  __device__ void quantize_by_own_amax() const {
    const float own = amax();
    if (threadIdx.x == 0) args.operand.multipliers[row] = outer_multiplier(Rule::kFp8Exact, own);
    const OuterScale outer = outer_scale(Rule::kFp8Exact, own);
    uint8_t* out = static_cast<uint8_t*>(args.operand.data) + row * k;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const uint4 bytes = transpose_quad(exchange.table.round_block<true>(values[i], outer));
      if (inside(i)) *reinterpret_cast<uint4*>(out + column(i)) = bytes;
    }
  }

  template <bool kUsual>
  __device__ void quantize(Widened widened) const {
    const Rule rule = kUsual ? Rule::kFp8Exact : args.format.rule;
    const bool fp8 = args.format.activations == NumberFormat::kFp8;
    const bool narrow = kUsual || widened == Widened::kE4M3;
    const float own = amax();
    const float used = live && args.amax != nullptr ? args.amax[row * args.amax_stride] : own;
    if (live && threadIdx.x == 0) {
      args.operand.multipliers[row] = row_multiplier(rule, fp8, used, own);
    }
    if (fp8) {
      const float scale = fp8_encode_scale(used);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const uint4 bytes = round_to_e4m3([&](int j) { return values[i][j] * scale; });
        narrow ? store_e4m3(i, bytes) : store_bf16(i, widen_e4m3(bytes));
      }
      return;
    }
    const OuterScale outer = outer_scale(rule, used);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const Block16& block = values[i];
      if constexpr (kUsual) {
        store_e4m3(i, exchange.table.round_block<false>(block, outer));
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

// With kRehearse, a dry run draws the code into the caches while the kernel before still runs.
template <RowOp kOp, int kBlocks, Job kJob, bool kRehearse = false>
__global__ void __launch_bounds__(1024)
    prepare_kernel(const __grid_constant__ PrepareArgs args, Widened widened) {
  __shared__ Exchange exchange;
  release_dependents();
  exchange.table.fill();
  if (kOp == RowOp::kNorm) exchange.squares.clear();
#pragma unroll 1
  for (int pass = kRehearse ? 0 : 1; pass < 2; ++pass) {
    Row<kOp, kBlocks> row{args, exchange, pass == 1};
    if constexpr (kOp == RowOp::kCopy) row.copy();
    if constexpr (kOp == RowOp::kNorm) row.norm();
    if constexpr (is_gated(kOp)) row.gate();
    if (args.values != nullptr) row.store(args.values);
    if constexpr (kJob == Job::kOwnAmax) {
      static_assert(!kRehearse);
      row.quantize_by_own_amax();
    } else if (args.format.activations != NumberFormat::kBf16) {
      row.template quantize<kJob == Job::kUsual>(widened);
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
  const bool plain = args.format.activations == NumberFormat::kBf16;
  const bool narrow = !plain && widened == Widened::kE4M3;
  if (narrow && compute_major() >= 9 && prepare_few_rows(args, stream)) return;
  const auto run = [&](auto* kernel, int block_warps, int blocks = 1) {
    const LaunchShape shape{.grid = dim3(args.rows, blocks),
                            .block = dim3(32 * block_warps),
                            .shared_bytes = narrow ? spreading_bytes(args) : 0,
                            .overlap = true,
                            .leaves_room = narrow && args.rows <= multiprocessors()};
    launch("prepare", kernel, shape, stream, args, widened);
  };
  const bool usual = narrow || plain;
  // GeGLU has only the last form, which takes any shape: each form is slow to compile.
  if constexpr (kOp != RowOp::kGeGlu) {
    const bool short_row = 32 * warps <= kShortRowThreads;
    const bool few = compute_major() >= 9 && args.rows <= 32;
    constexpr auto kRehearsing = prepare_kernel<kOp, 1, Job::kUsual, true>;
    if (few && usual && short_row) return run(kRehearsing, warps);
    if (few && plain && kOp != RowOp::kNorm) return run(kRehearsing, 4, ceil_div(warps, 4));
    // A thread with two blocks has more loads in flight, and two long rows fit on a multiprocessor.
    const bool many_long_rows = kOp == RowOp::kCopy && narrow && warps >= 8 && args.rows > 768;
    const bool alone = args.rows <= (narrow ? multiprocessors() : 256);
    const bool one_each =
        (short_row && !many_long_rows) || (kOp != RowOp::kNorm && warps <= 32 && alone);
    if (narrow && args.format.activations == NumberFormat::kNvfp4 && args.amax == nullptr &&
        args.k % 64 == 0) {
      return one_each ? run(prepare_kernel<kOp, 1, Job::kOwnAmax>, warps)
                      : run(prepare_kernel<kOp, 2, Job::kOwnAmax>, ceil_div(warps, 2));
    }
    if (one_each) {
      return run(usual ? prepare_kernel<kOp, 1, Job::kUsual> : prepare_kernel<kOp, 1, Job::kAny>,
                 warps);
    }
  }
  run(usual ? prepare_kernel<kOp, 2, Job::kUsual> : prepare_kernel<kOp, 2, Job::kAny>,
      ceil_div(warps, 2));
}

}  // namespace

void prepare_rows(const PrepareArgs& args, Widened widened, Stream stream) {
  if (args.op == RowOp::kNorm) return prepare_with<RowOp::kNorm>(args, widened, stream);
  if (args.op == RowOp::kSwiGlu) return prepare_with<RowOp::kSwiGlu>(args, widened, stream);
  if (args.op == RowOp::kGeGlu) return prepare_with<RowOp::kGeGlu>(args, widened, stream);
  prepare_with<RowOp::kCopy>(args, widened, stream);
}

}  // namespace minite::cuda
