// Rounding with error feedback. Sixteen lanes hold the sixteen columns of one row's current block,
// and the rows of a thread block share each piece of the table.
#include "kernels/cuda/families.h"
#include "kernels/cuda/warp.cuh"

namespace minite::cuda {
namespace {

constexpr int kRows = 16;
constexpr int kThreads = kRows * kBlockSize;
// Moves each line of a shared array to other banks.
constexpr int kPadding = 4;
constexpr int kVector = 8;  // BF16 values in one load
constexpr int kMaxLoads =
    ceil_div(kBlockSize * (2 * kMaxFeedbackRank + kBlockSize) / kVector, kThreads);

// The table's lines for one block, on their way from global to shared memory.
class Piece {
 public:
  __device__ explicit Piece(const FeedbackTable& table) : line_vectors_(table.width() / kVector) {}

  __device__ void load(const Bf16* lines) {
#pragma unroll
    for (int i = 0; i < kMaxLoads; ++i) {
      const int at = i * kThreads + threadIdx.x;
      if (at < kBlockSize * line_vectors_) vectors_[i] = reinterpret_cast<const uint4*>(lines)[at];
    }
  }

  __device__ void store(float* lines) const {
#pragma unroll
    for (int i = 0; i < kMaxLoads; ++i) {
      const int at = i * kThreads + threadIdx.x;
      if (at >= kBlockSize * line_vectors_) break;
      float values[kVector];
      unpack_bf16(vectors_[i], values);
      auto* to = reinterpret_cast<float4*>(lines + at * kVector + at / line_vectors_ * kPadding);
      to[0] = {values[0], values[1], values[2], values[3]};
      to[1] = {values[4], values[5], values[6], values[7]};
    }
  }

 private:
  int line_vectors_;
  uint4 vectors_[kMaxLoads] = {};
};

template <typename T, typename Combine>
__device__ __forceinline__ T across_block(T value, Combine combine) {
#pragma unroll
  for (int step = kBlockSize / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

__device__ __forceinline__ float4 four_at(const float* values) {
  return *reinterpret_cast<const float4*>(values);
}

// Both rows of a warp must take part in each exchange, so both try all of the rule's candidates.
template <Rule kRule>
__device__ __forceinline__ uint8_t weighted_scale(float target, float cost, OuterScale outer) {
  const float largest = across_block(target, [](float a, float b) { return max_magnitude(a, b); });
  ScaleCandidates candidates = scale_candidates(kRule, largest, outer);
  if (kRule == Rule::kFp8Exact) candidates.count = 3;  // A block of zeros repeats its one.
  return best_scale(candidates, [&](uint8_t tried) {
    const float miss = target - BlockRounder(kRule, tried, outer)(target);
    return across_block((miss * miss) * cost, [](float a, float b) { return a + b; });
  });
}

template <Rule kRule>
__global__ void __launch_bounds__(kThreads) round_with_feedback(QuantizeArgs args) {
  extern __shared__ float4 shared[];
  const FeedbackTable& table = args.feedback;
  const int stride = table.width() + kPadding;
  const int column = threadIdx.x % kBlockSize;
  float* lines = reinterpret_cast<float*>(shared);
  float* sums = lines + kBlockSize * stride + threadIdx.x / kBlockSize * (table.rank + kPadding);
  const float* line = lines + column * stride;
  // Rows past the end repeat the last, and write the same bytes.
  const int64_t row = min(int64_t{blockIdx.x} * kRows + threadIdx.x / kBlockSize, args.x.rows - 1);
  const OuterScale outer = outer_scale(kRule, args.amax[args.amax_per_row ? row : 0]);
  const Bf16* weights = args.x.bf16 + row * args.x.k + column;
  for (int c = column; c < table.rank; c += kBlockSize) sums[c] = 0;

  Piece piece(table);
  piece.load(table.lines);
  Bf16 next = weights[0];
  for (int64_t first = 0; first < args.x.k; first += kBlockSize) {
    __syncthreads();
    piece.store(lines);
    __syncthreads();
    const float weight = to_float(next);
    if (first + kBlockSize < args.x.k) {
      piece.load(table.lines + (first + kBlockSize) * table.width());
      next = weights[first + kBlockSize];
    }

    float target = weight;
#pragma unroll 8
    for (int c = 0; c < table.rank; c += 4) {
      const float4 sum = four_at(sums + c);
      const float4 gain = four_at(line + table.gains() + c);
      target = fmaf(sum.y, gain.y, fmaf(sum.x, gain.x, target));
      target = fmaf(sum.w, gain.w, fmaf(sum.z, gain.z, target));
    }

    const float* neighbours = line + table.neighbours();
    const uint8_t scale = weighted_scale<kRule>(target, neighbours[column], outer);
    const BlockRounder rounded(kRule, scale, outer);
    float moved = target;
#pragma unroll
    for (int i = 0; i < kBlockSize - 1; ++i) {
      const float miss = __shfl_sync(kAllLanes, target - rounded(moved), i, kBlockSize);
      if (i < column) moved = fmaf(miss, neighbours[i], moved);
    }

    const uint32_t code = encode_e2m1(rounded.scaled(moved));
    const uint32_t pair = code | (__shfl_xor_sync(kAllLanes, code, 1) << 4);
    const int64_t at = row * args.x.k + first + column;
    if (column % 2 == 0) args.codes[at / 2] = static_cast<uint8_t>(pair);
    if (column == 0) args.block_scales[at / kBlockSize] = scale;

    float errors[kBlockSize];
    const float error = weight - rounded(moved);
#pragma unroll
    for (int i = 0; i < kBlockSize; ++i) errors[i] = __shfl_sync(kAllLanes, error, i, kBlockSize);
    __syncwarp();  // The other lanes have read the sums.
    for (int c = 4 * column; c < table.rank; c += 4 * kBlockSize) {
      float4 sum = four_at(sums + c);
#pragma unroll
      for (int i = 0; i < kBlockSize; ++i) {
        const float4 share = four_at(lines + i * stride + c);
        sum = {fmaf(errors[i], share.x, sum.x), fmaf(errors[i], share.y, sum.y),
               fmaf(errors[i], share.z, sum.z), fmaf(errors[i], share.w, sum.w)};
      }
      *reinterpret_cast<float4*>(sums + c) = sum;
    }
  }
}

}  // namespace

void quantize_with_feedback(const QuantizeArgs& args, Stream stream) {
  const auto kernel = args.rule == Rule::kMax           ? round_with_feedback<Rule::kMax>
                      : args.rule == Rule::kFourOverSix ? round_with_feedback<Rule::kFourOverSix>
                                                        : round_with_feedback<Rule::kFp8Exact>;
  const FeedbackTable& table = args.feedback;
  const size_t floats = kBlockSize * (table.width() + kPadding) + kRows * (table.rank + kPadding);
  launch("quantize with feedback", kernel,
         {.grid = static_cast<unsigned>(ceil_div(args.x.rows, kRows)),
          .block = kThreads,
          .shared_bytes = floats * sizeof(float)},
         stream, args);
}

}  // namespace minite::cuda
