// Rounding with error feedback. Sixteen lanes hold the sixteen columns of one row's current block,
// and the rows of a thread block share each piece of the table.
#include "kernels/cuda/collective.cuh"
#include "kernels/cuda/families.h"
#include "kernels/cuda/warp.cuh"

namespace minite::cuda {
namespace {

constexpr int kRows = 16;
constexpr int kThreads = kRows * kBlockSize;
constexpr int kVector = 8;  // BF16 values in one load
// Each line of a shared array is one load longer than its values, which moves it to other banks.
constexpr int kSumPadding = 4;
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

  __device__ void store(uint4* lines) const {
#pragma unroll
    for (int i = 0; i < kMaxLoads; ++i) {
      const int at = i * kThreads + threadIdx.x;
      if (at < kBlockSize * line_vectors_) lines[at + at / line_vectors_] = vectors_[i];
    }
  }

 private:
  int line_vectors_;
  uint4 vectors_[kMaxLoads] = {};
};

struct Eight {
  float values[kVector];

  __device__ __forceinline__ explicit Eight(uint4 vector) { unpack_bf16(vector, values); }
  __device__ __forceinline__ explicit Eight(const float4* from)
      : values{from[0].x, from[0].y, from[0].z, from[0].w,
               from[1].x, from[1].y, from[1].z, from[1].w} {}

  __device__ __forceinline__ void store(float4* to) const {
    to[0] = {values[0], values[1], values[2], values[3]};
    to[1] = {values[4], values[5], values[6], values[7]};
  }
};

// Both rows of a warp must take part in each exchange, so both try all of the rule's candidates.
template <Rule kRule>
__device__ __forceinline__ uint8_t weighted_scale(float target, float cost, OuterScale outer) {
  const float largest =
      across_warp<kBlockSize>(target, [](float a, float b) { return max_magnitude(a, b); });
  ScaleCandidates candidates = scale_candidates(kRule, largest, outer);
  if (kRule == Rule::kFp8Exact) candidates.count = 3;  // A block of zeros repeats its one.
  return best_scale(candidates, [&](uint8_t tried) {
    const float miss = target - BlockRounder(kRule, tried, outer)(target);
    return across_warp<kBlockSize>((miss * miss) * cost, [](float a, float b) { return a + b; });
  });
}

template <Rule kRule>
__global__ void __launch_bounds__(kThreads) round_with_feedback(QuantizeArgs args) {
  extern __shared__ uint4 lines[];
  const FeedbackTable& table = args.feedback;
  const int stride = table.width() / kVector + 1;
  const int column = threadIdx.x % kBlockSize;
  const uint4* line = lines + column * stride;
  float4* sums = reinterpret_cast<float4*>(lines + kBlockSize * stride) +
                 threadIdx.x / kBlockSize * ((table.rank + kSumPadding) / 4);
  // Rows past the end repeat the last, and write the same bytes.
  const int64_t row = min(int64_t{blockIdx.x} * kRows + threadIdx.x / kBlockSize, args.x.rows - 1);
  const OuterScale outer = outer_scale(kRule, args.amax[args.amax_per_row ? row : 0]);
  const Bf16* weights = args.x.bf16 + row * args.x.k + column;
  for (int c = column; c < table.rank / 4; c += kBlockSize) sums[c] = {};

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
#pragma unroll 4
    for (int c = 0; c < table.rank / kVector; ++c) {
      const Eight sum(sums + 2 * c);
      const Eight gain(line[table.gains() / kVector + c]);
#pragma unroll
      for (int i = 0; i < kVector; ++i) target = fmaf(sum.values[i], gain.values[i], target);
    }

    const uint4* neighbours = line + table.neighbours() / kVector;
    const Eight shares[2] = {Eight(neighbours[0]), Eight(neighbours[1])};
    const float cost = to_float(reinterpret_cast<const Bf16*>(neighbours)[column]);
    const uint8_t scale = weighted_scale<kRule>(target, cost, outer);
    const BlockRounder rounded(kRule, scale, outer);
    float moved = target;
#pragma unroll
    for (int i = 0; i < kBlockSize - 1; ++i) {
      const float miss = __shfl_sync(kAllLanes, target - rounded(moved), i, kBlockSize);
      if (i < column) moved = fmaf(miss, shares[i / kVector].values[i % kVector], moved);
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
    for (int c = column; c < table.rank / kVector; c += kBlockSize) {
      Eight sum(sums + 2 * c);
#pragma unroll
      for (int i = 0; i < kBlockSize; ++i) {
        const Eight share(lines[i * stride + c]);
#pragma unroll
        for (int j = 0; j < kVector; ++j)
          sum.values[j] = fmaf(errors[i], share.values[j], sum.values[j]);
      }
      sum.store(sums + 2 * c);
    }
  }
}

}  // namespace

void quantize_with_feedback(const QuantizeArgs& args, Stream stream) {
  const auto kernel = args.rule == Rule::kMax           ? round_with_feedback<Rule::kMax>
                      : args.rule == Rule::kFourOverSix ? round_with_feedback<Rule::kFourOverSix>
                                                        : round_with_feedback<Rule::kFp8Exact>;
  const FeedbackTable& table = args.feedback;
  const size_t bytes = kBlockSize * (table.width() + kVector) * sizeof(Bf16) +
                       kRows * (table.rank + kSumPadding) * sizeof(float);
  launch("quantize with feedback", kernel,
         {.grid = static_cast<unsigned>(ceil_div(args.x.rows, kRows)),
          .block = kThreads,
          .shared_bytes = bytes},
         stream, args);
}

}  // namespace minite::cuda
