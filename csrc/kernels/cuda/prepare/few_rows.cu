// The row-wise step and quantising while decoding, where the wait for one row is all that counts.
//
// All that does not depend on the row is worked out while the kernel before still runs.
#include <algorithm>

#include "kernels/cuda/collective.cuh"
#include "kernels/cuda/hopper/async.cuh"
#include "kernels/cuda/prepare/quantize_block.cuh"
#include "kernels/cuda/prepare/steps.cuh"

namespace minite::cuda {
namespace {

constexpr int kCluster = 8;

// How a row is shared out. With quarters, a thread quantises a quarter of a 16-block, and the
// kernel runs twice: a rehearsal, which touches no global memory, draws the code into the caches.
enum class Cut : uint8_t {
  kWhole,     // one block, with a 16-block for each thread
  kQuarters,  // four blocks. Each reads the whole of a short row, which is quicker than asking.
  kCluster,   // quarters too, and each warp sends its largest magnitude to all of the blocks
};

// A value that has passed through a shuffle stays in a register. The assembler would otherwise work
// it out only after the wait for the inputs.
template <typename Value>
__device__ __forceinline__ Value keep(Value value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % 32);
}

// A thread's words in global memory, if it has any.
template <int kWords>
class Place {
 public:
  __device__ Place(const void* matrix, int64_t bytes, bool inside)
      : address_(keep(inside && matrix ? reinterpret_cast<uint64_t>(matrix) + bytes : 0)) {}

  __device__ bool exists() const { return address_ != 0; }

  // Gives zeros where it reads nothing.
  __device__ __forceinline__ void load(uint32_t (&words)[kWords], bool live) const {
    Words loaded{};
    if (live && exists()) loaded = *pointer();
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = loaded.words[i];
  }

  __device__ __forceinline__ void store(const uint32_t (&words)[kWords], bool live) const {
    Words stored;
#pragma unroll
    for (int i = 0; i < kWords; ++i) stored.words[i] = words[i];
    if (live && exists()) *pointer() = stored;
  }

 private:
  struct alignas(std::min(4 * kWords, 16)) Words {
    uint32_t words[kWords];
  };

  __device__ Words* pointer() const {
    return static_cast<Words*>(__cvta_global_to_generic(address_));
  }

  uint64_t address_;
};

// Where a thread's kPairs pairs of the row lie, from pair `kPairs * index` on.
template <RowOp kOp, int kPairs>
struct RowPart {
  static constexpr bool kNorm = kOp == RowOp::kNorm;
  static constexpr bool kGated = kOp == RowOp::kSwiGlu;

  const PrepareArgs& args;
  const int index;
  const int column = 2 * kPairs * index;
  const bool inside = column < args.k;
  const int64_t start = blockIdx.x * args.k;
  const int64_t bytes = 2 * (start + column);
  const Place<kPairs> x{kGated ? args.x + start : args.x, bytes, inside};
  const Place<kPairs> other{kGated ? args.x + start + args.k : args.addend, bytes, inside};
  uint32_t gains[kPairs];
  uint32_t pairs[kPairs];  // for a norm, of the sum
  uint32_t others[kPairs];

  __device__ RowPart(const PrepareArgs& args, int index) : args(args), index(index) {
    if constexpr (kNorm) Place<kPairs>(args.gain, 2 * column, inside).load(gains, true);
  }

  __device__ __forceinline__ void load(bool live) {
    x.load(pairs, live);
    if constexpr (kOp != RowOp::kCopy) other.load(others, live);
  }

  __device__ __forceinline__ void combine() {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if constexpr (kGated) pairs[i] = swiglu_pair(pairs[i], others[i]);
      if constexpr (kNorm) pairs[i] = other.exists() ? add_pair(pairs[i], others[i]) : pairs[i];
    }
  }

  __device__ __forceinline__ const Block16& block() const {
    static_assert(kPairs == kBlockSize / 2);
    return reinterpret_cast<const Block16&>(pairs);
  }

  // The FP32 bits of the largest magnitude, before a norm's scale. NaN counts as the largest.
  __device__ __forceinline__ uint32_t largest() const {
    if constexpr (kNorm) {
      float low = 0;
      float high = 0;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        raise(low, low_bf16(pairs[i]) * low_bf16(gains[i]));
        raise(high, high_bf16(pairs[i]) * high_bf16(gains[i]));
      }
      return max(__float_as_uint(low), __float_as_uint(high));
    } else if constexpr (kPairs == 2) {
      return magnitude_bits({pairs[0], pairs[1], 0, 0});
    } else {
      return block().magnitude_bits();
    }
  }

 private:
  static __device__ __forceinline__ void raise(float& largest, float value) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
  }
};

// The largest magnitude of each warp that shares a row, in shared memory.
template <bool kInCluster>
struct RowMaxima {
  static constexpr int kSlots = kInCluster ? 32 * kCluster : 32;
  alignas(16) uint32_t of_warps[kSlots];
  Barrier delivered;

  __device__ __forceinline__ void clear() {
    const unsigned warps = (kInCluster ? gridDim.y : 1) * blockDim.x / 32;
    for (unsigned i = warps + threadIdx.x; i < kSlots; i += blockDim.x) of_warps[i] = 0;
    if constexpr (kInCluster) {
      if (threadIdx.x == 0) {
        delivered.init(1);
        delivered.arrive_expecting(warps * sizeof(uint32_t));
        publish_barriers();
      }
      cluster_sync();
    }
  }

  // Outside a cluster, this is also a barrier for the block.
  __device__ __forceinline__ float exchange(uint32_t bits, int warp, unsigned lane, bool live) {
    bits = __reduce_max_sync(kAllLanes, bits);
    if constexpr (kInCluster) {
      if (live && lane < gridDim.y) send(bits, lane, of_warps + warp, delivered);
      delivered.wait(live ? 0 : 1);
#pragma unroll
      for (int i = 0; i < kSlots / 128; ++i) {
        const uint4 four = live ? reinterpret_cast<uint4*>(of_warps)[32 * i + lane] : uint4{};
        bits = max(bits, max(max(four.x, four.y), max(four.z, four.w)));
      }
    } else {
      if (lane == 0) of_warps[warp] = bits;
      __syncthreads();
      bits = of_warps[lane];
    }
    // With an amax of zero, the rehearsal would skip the division by it.
    return live ? __uint_as_float(__reduce_max_sync(kAllLanes, bits)) : 1.0F;
  }
};

// Few enough to fit beside the GEMMs before and after.
constexpr int registers_for(RowOp op, Cut cut) {
  if (cut == Cut::kWhole) return op == RowOp::kSwiGlu ? 64 : 56;
  return op == RowOp::kNorm ? 64 : 40;
}

template <RowOp kOp, Cut kCut, bool kFp8>
__global__ void __maxnreg__(registers_for(kOp, kCut))
    few_rows_kernel(const __grid_constant__ PrepareArgs args) {
#if __CUDA_ARCH__ >= 900
  constexpr bool kWhole = kCut == Cut::kWhole;
  constexpr int kPairs = kWhole ? kBlockSize / 2 : 2;
  struct Memory {
    RowMaxima<kCut == Cut::kCluster> maxima;
    RowSquares squares;
    ExactScales table;
  };
  __shared__ Memory shared;
  release_dependents();
  if (blockIdx.x >= args.rows) return;
  Memory& memory = keep_address(shared);
  const int thread = keep(threadIdx.x);
  RowPart<kOp, kPairs> own(args, blockIdx.y * blockDim.x + thread);
  RowPart<kOp, kBlockSize / 2> whole(args, thread);  // for kQuarters
  const int64_t padded = ceil_div(args.k, 64) * 64;
  const Place<kPairs / 2> operand(
      args.operand.data,
      blockIdx.x * padded + (kWhole ? own.column : 4 * e4m3_word_place(own.index)),
      own.column < padded);
  const Place<1> multiplier(args.operand.multipliers, 4 * blockIdx.x, own.index == 0);
  const Place<kPairs> sum(args.addend ? args.sum : nullptr, own.bytes, own.inside);
  const Place<kPairs> values(args.values, own.bytes, own.inside);
  const Place<1> given(args.amax, 0, own.column < padded);
  const float per_value = keep(RowSquares::per_value(args));
  memory.table.fill();
  if (kOp == RowOp::kNorm) memory.squares.clear();
  memory.maxima.clear();

#pragma unroll 1
  for (int pass = kWhole ? 1 : 0; pass < 2; ++pass) {
    const bool live = pass == 1;
    if (live) wait_for_inputs();
    if constexpr (kCut == Cut::kQuarters) whole.load(live);
    own.load(live);
    uint32_t given_amax[1];
    given.load(given_amax, !kWhole && live);
    if constexpr (kCut == Cut::kQuarters) whole.combine();
    own.combine();

    uint32_t largest = own.largest();  // becomes that of the 16-block
    const uint32_t offered = kCut == Cut::kQuarters ? whole.largest() : largest;
    if constexpr (!kWhole) {
      largest = across_warp<4>(largest, [](uint32_t a, uint32_t b) { return max(a, b); });
    }
    if constexpr (kOp == RowOp::kNorm) {
      if constexpr (kWhole) memory.squares.add(own.block().sum_of_squares());
      if constexpr (!kWhole) memory.squares.add(whole.block().sum_of_squares());
    }
    float amax = memory.maxima.exchange(offered, (kCut == Cut::kQuarters ? thread : own.index) / 32,
                                        thread % 32, live);
    if constexpr (kOp == RowOp::kNorm) {
      sum.store(own.pairs, live);
      const float scale = memory.squares.scale(per_value, args.epsilon);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) own.pairs[i] = norm_pair(own.pairs[i], own.gains[i], scale);
      const uint32_t both = pack_bf16(amax * scale, __uint_as_float(largest) * scale);
      amax = low_bf16(both);
      largest = __float_as_uint(high_bf16(both));
    }
    values.store(own.pairs, live);

    const float used = !kWhole && live && given.exists() ? __uint_as_float(given_amax[0]) : amax;
    uint32_t words[kPairs / 2];
    if constexpr (kFp8) {
      const float scale = fp8_encode_scale(used);
#pragma unroll
      for (int i = 0; i < kPairs / 2; ++i)
        words[i] = scale_to_e4m3({own.pairs[2 * i], own.pairs[2 * i + 1]}, scale);
    } else {
      memory.table.template round_to_bytes<!kWhole>(own.pairs, largest,
                                                    outer_scale(Rule::kFp8Exact, used), words);
    }
    if constexpr (kWhole) {
      const uint4 placed = transpose_quad({words[0], words[1], words[2], words[3]});
      operand.store({placed.x, placed.y, placed.z, placed.w}, live);
    } else {
      operand.store(words, live);
    }
    multiplier.store({__float_as_uint(row_multiplier(Rule::kFp8Exact, kFp8, used, amax))}, live);
    if (kCut == Cut::kQuarters && !live) __syncthreads();
  }
#endif
}

// Lets the kernel go beyond the portable size, as far as this card allows.
int largest_cluster(void (*kernel)(PrepareArgs), const LaunchShape& shape) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "prepare");
  const cudaLaunchConfig_t config{dim3(2 * kCluster), shape.block, shape.shared_bytes};
  int blocks = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config), "prepare");
  return std::clamp(blocks, 1, 2 * kCluster);
}

template <RowOp kOp, Cut kCut>
void prepare_cut(const PrepareArgs& args, int warps, Stream stream) {
  const bool fp8 = args.format.activations == NumberFormat::kFp8;
  auto* const kernel = fp8 ? few_rows_kernel<kOp, kCut, true> : few_rows_kernel<kOp, kCut, false>;
  LaunchShape shape{.grid = dim3(args.rows, kCut == Cut::kQuarters ? 4 : 1),
                    .block = dim3(32 * warps),
                    .shared_bytes = spreading_bytes(args),
                    .overlap = true,
                    .leaves_room = args.rows <= multiprocessors()};
  if (kCut == Cut::kCluster) {
    shape.grid.y = shape.cluster.y = std::clamp(warps, 2, kCluster);
    shape.block.x = 32 * ceil_div(4 * warps, shape.grid.y);
  } else if (kOp == RowOp::kNorm && args.rows > 64 && shape.leaves_room) {
    // These blocks share nothing. A cluster only spreads them, and takes no shared memory for it.
    shape.cluster.x = largest_cluster(kernel, shape);
    shape.grid.x = ceil_div(shape.grid.x, shape.cluster.x) * shape.cluster.x;
  }
  launch("prepare", kernel, shape, stream, args);
}

template <RowOp kOp>
bool prepare_few(const PrepareArgs& args, Stream stream) {
  const int warps = static_cast<int>(ceil_div(args.k, 32 * kBlockSize));
  const bool short_row = 32 * warps <= kShortRowThreads;
  if (kOp == RowOp::kNorm && !short_row) return false;
  if (args.rows <= 32 && args.amax_stride == 0 && args.sum != args.x) {
    constexpr Cut kShort = kOp == RowOp::kSwiGlu ? Cut::kCluster : Cut::kQuarters;
    constexpr Cut kLong = kOp == RowOp::kNorm ? kShort : Cut::kCluster;
    (short_row ? prepare_cut<kOp, kShort> : prepare_cut<kOp, kLong>)(args, warps, stream);
    return true;
  }
  if (args.amax != nullptr || warps > 32 || args.rows > (short_row ? 2 : 1) * multiprocessors()) {
    return false;
  }
  prepare_cut<kOp, Cut::kWhole>(args, warps, stream);
  return true;
}

}  // namespace

bool prepare_few_rows(const PrepareArgs& args, Stream stream) {
  if (args.op == RowOp::kNorm) return prepare_few<RowOp::kNorm>(args, stream);
  if (args.op == RowOp::kSwiGlu) return prepare_few<RowOp::kSwiGlu>(args, stream);
  return args.op == RowOp::kCopy && prepare_few<RowOp::kCopy>(args, stream);
}

}  // namespace minite::cuda
