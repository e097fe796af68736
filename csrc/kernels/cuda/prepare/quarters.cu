// The row-wise step and quantising for a few rows, where the wait for one row is all that counts.
//
// Several blocks share a row, and a thread quantises only a quarter of a 16-block. Each kernel runs
// twice: a rehearsal, which touches no global memory, draws the code into the caches while the
// kernel before still runs.
#include <algorithm>

#include "kernels/cuda/hopper/async.cuh"
#include "kernels/cuda/prepare/quantize_block.cuh"
#include "kernels/cuda/prepare/steps.cuh"

namespace minite::cuda {
namespace {

constexpr int kCluster = 8;

// A thread's four values of the row.
struct Quarter {
  const PrepareArgs& args;
  const bool live;
  const int64_t row = blockIdx.x;
  const int word = blockIdx.y * blockDim.x + threadIdx.x;
  const bool inside = live && 4 * word < args.k;

  __device__ uint2 load(const Bf16* from) const {
    return inside ? reinterpret_cast<const uint2*>(from)[word] : uint2{};
  }

  __device__ void store(Bf16* matrix, uint2 four) const {
    if (inside && matrix != nullptr) reinterpret_cast<uint2*>(matrix + row * args.k)[word] = four;
  }

  __device__ void finish(const ExactScales& table, uint2 four, float amax) const {
    const bool fp8 = args.format.activations == NumberFormat::kFp8;
    const float used = choose_amax(args, Rule::kFp8Exact, fp8, amax, live, word == 0);
    const uint32_t bytes = fp8 ? scale_to_e4m3(four, fp8_encode_scale(used))
                               : table.round_quarter(four, outer_scale(Rule::kFp8Exact, used));
    store(args.values, four);
    const int64_t words = ceil_div(args.k, 64) * 16;
    if (!live || word >= words) return;
    static_cast<uint32_t*>(args.operand.data)[row * words + e4m3_word_place(word)] =
        inside ? bytes : 0;
  }
};

// The FP32 bits of the largest magnitude among the products. NaN counts as the largest.
__device__ __forceinline__ uint32_t product_magnitude_bits(const Block16& x, const Block16& gain) {
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < kBlockSize; ++i)
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest[i % 2]) : "f"(fabsf(x[i] * gain[i])));
  return max(__float_as_uint(largest[0]), __float_as_uint(largest[1]));
}

// Each of four blocks reads the whole of a short row, which is quicker than asking the others.
template <bool kNorm>
__global__ void __launch_bounds__(kShortRowThreads)
    short_quarters(const __grid_constant__ PrepareArgs args) {
  __shared__ ExactScales table;
  __shared__ RowSquares squares;
  __shared__ uint32_t maxima[32];
  release_dependents();
  table.fill();
  squares.clear();
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    const Quarter own{args, pass == 1};
    const auto load_block = [&](const Bf16* from) {
      const int column = threadIdx.x * kBlockSize;
      return own.live && column < args.k ? Block16::load(from + column) : Block16{};
    };
    const Block16 gains = kNorm ? load_block(args.gain) : Block16{};
    const uint2 own_gains = kNorm ? own.load(args.gain) : uint2{};
    const int64_t start = own.row * args.k;
    // Without an addend, x stands in for it, so that no load waits behind a branch.
    const bool adds = kNorm && args.addend != nullptr;
    const Bf16* addend = adds ? args.addend : args.x;
    if (own.live) wait_for_inputs();
    Block16 block = load_block(args.x + start);
    uint2 four = own.load(args.x + start);
    if constexpr (kNorm) {
      const Block16 added = load_block(addend + start);
      const uint2 own_added = own.load(addend + start);
      const auto sum = [&](uint32_t a, uint32_t b) { return adds ? add_pair(a, b) : a; };
      block.combine(added, sum);
      four = {sum(four.x, own_added.x), sum(four.y, own_added.y)};
      squares.add(block.sum_of_squares());
    }
    const unsigned lane = threadIdx.x % 32;
    uint32_t bits = kNorm ? product_magnitude_bits(block, gains) : block.magnitude_bits();
    bits = __reduce_max_sync(kAllLanes, bits);
    if (lane == 0) maxima[threadIdx.x / 32] = bits;
    __syncthreads();
    float amax =
        __uint_as_float(__reduce_max_sync(kAllLanes, lane < blockDim.x / 32 ? maxima[lane] : 0U));
    const uint2 summed = four;
    if constexpr (kNorm) {
      const float scale = squares.scale(args);
      four = {norm_pair(four.x, own_gains.x, scale), norm_pair(four.y, own_gains.y, scale)};
      amax = low_bf16(pack_bf16(amax * scale, 0.0F));
    }
    own.finish(table, four, amax);
    if (adds) own.store(args.sum, summed);
    if (pass == 0) __syncthreads();
  }
}

// The blocks of a cluster each take a part of the row, and each warp sends its largest magnitude to
// all of them.
template <bool kSwiGlu>
__global__ void __launch_bounds__(1024) long_quarters(const __grid_constant__ PrepareArgs args) {
#if __CUDA_ARCH__ >= 900
  __shared__ ExactScales table;
  __shared__ uint32_t maxima[kCluster * 32];
  __shared__ Barrier delivered;
  release_dependents();
  table.fill();
  const unsigned slots = gridDim.y * blockDim.x / 32;
  if (threadIdx.x == 0) {
    delivered.init(1);
    delivered.arrive_expecting(slots * sizeof(uint32_t));
    publish_barriers();
  }
  cluster_sync();
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    const Quarter own{args, pass == 1};
    const Bf16* from = args.x + own.row * args.k * (kSwiGlu ? 2 : 1);
    if (own.live) wait_for_inputs();
    uint2 four = own.load(from);
    if constexpr (kSwiGlu) {
      const uint2 up = own.load(from + args.k);
      four = {swiglu_pair(four.x, up.x), swiglu_pair(four.y, up.y)};
    }
    const unsigned lane = threadIdx.x % 32;
    uint32_t bits = __reduce_max_sync(kAllLanes, magnitude_bits({four.x, four.y, 0, 0}));
    if (own.live) {
      if (lane < gridDim.y) send(bits, lane, maxima + own.word / 32, delivered);
      delivered.wait(0);
    }
#pragma unroll
    for (int i = 0; i < kCluster; ++i)
      bits = max(bits, own.live && 32 * i + lane < slots ? maxima[32 * i + lane] : 0U);
    own.finish(table, four, __uint_as_float(__reduce_max_sync(kAllLanes, bits)));
  }
#endif
}

}  // namespace

void prepare_quarters(const PrepareArgs& args, Stream stream) {
  const int warps = static_cast<int>(ceil_div(args.k, 32 * kBlockSize));
  if (args.op != RowOp::kSwiGlu && 32 * warps <= kShortRowThreads) {
    launch("prepare", args.op == RowOp::kNorm ? short_quarters<true> : short_quarters<false>,
           {.grid = dim3(args.rows, 4),
            .block = dim3(32 * warps),
            .overlap = true,
            .leaves_room = true},
           stream, args);
    return;
  }
  const int parts = std::clamp(warps, 2, kCluster);
  const LaunchShape shape{.grid = dim3(args.rows, parts),
                          .block = dim3(32 * ceil_div(4 * warps, parts)),
                          .cluster = dim3(1, parts),
                          .overlap = true,
                          .leaves_room = true};
  launch("prepare", args.op == RowOp::kSwiGlu ? long_quarters<true> : long_quarters<false>, shape,
         stream, args);
}

}  // namespace minite::cuda
