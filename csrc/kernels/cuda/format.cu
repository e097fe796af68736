// amax and quantising to the standard NVFP4 layout or FP8. The arithmetic is that of csrc/format.
#include "format/fp8.h"
#include "kernels/cuda/collective.cuh"
#include "kernels/cuda/families.h"
#include "kernels/cuda/octet.cuh"

namespace minite::cuda {
namespace {

constexpr int kThreads = 256;

__device__ __forceinline__ Floats8 load_floats(const Matrix& x, int64_t at) {
  return x.bf16 != nullptr ? cuda::load_floats(x.bf16 + at) : cuda::load_floats(x.fp32 + at);
}

// The largest magnitude in this thread's share of the elements from `first` up to `last`.
__device__ float magnitude_of_span(const Matrix& x, int64_t first, int64_t last, int64_t thread,
                                   int64_t threads) {
  float largest = 0;
  if (x.bf16 != nullptr && rows_are_aligned(x.bf16, x.k)) {
#pragma unroll 4
    for (int64_t at = first + thread * kOctet; at < last; at += threads * kOctet) {
      largest = max_magnitude(largest, __uint_as_float(magnitude_bits(load_octet(x.bf16 + at))));
    }
    return largest;
  }
#pragma unroll 8
  for (int64_t at = first + thread; at < last; at += threads) {
    largest = max_magnitude(largest, x.bf16 != nullptr ? to_float(x.bf16[at]) : x.fp32[at]);
  }
  return largest;
}

__global__ void __launch_bounds__(kThreads) matrix_amax(Matrix x, float* out) {
  raise_amax(out, magnitude_of_span(x, 0, x.rows * x.k, blockIdx.x * kThreads + threadIdx.x,
                                    gridDim.x * kThreads));
}

// One warp for each row.
__global__ void __launch_bounds__(kThreads) row_amax(Matrix x, float* out) {
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpLanes;
  if (row >= x.rows) return;
  const int lane = threadIdx.x % kWarpLanes;
  const float largest =
      across_warp(magnitude_of_span(x, row * x.k, (row + 1) * x.k, lane, kWarpLanes),
                  [](float a, float b) { return max_magnitude(a, b); });
  if (lane == 0) out[row] = largest;
}

// Combines the 16 rows of a tile, one in each lane, in the order that the format fixes for errors.
template <typename Combine>
__device__ __forceinline__ float across_tile(float value, Combine combine) {
#pragma unroll
  for (int step = kBlockSize / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(group_mask(kBlockSize), value, step));
  }
  return value;
}

// One thread for each 16 values of a row. With tiles, 16 neighbouring lanes hold one tile's rows.
template <Rule kRule>
__global__ void __launch_bounds__(kThreads) quantize_blocks(QuantizeArgs args) {
  const int64_t row_blocks = args.x.k / kBlockSize;
  int64_t block = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (block >= args.x.rows * row_blocks) return;
  if (args.tiles) {
    const int64_t tile = block / kBlockSize;
    block = (tile / row_blocks * kBlockSize + block % kBlockSize) * row_blocks + tile % row_blocks;
  }
  const Floats8 halves[2] = {load_floats(args.x, block * kBlockSize),
                             load_floats(args.x, block * kBlockSize + kOctet)};
  float values[kBlockSize];
#pragma unroll
  for (int i = 0; i < kBlockSize; ++i) values[i] = halves[i / kOctet][i % kOctet];
  const OuterScale outer =
      outer_scale(kRule, args.amax[args.amax_per_row ? block / row_blocks : 0]);

  float largest = block_magnitude(values);
  if (args.tiles) {
    largest = across_tile(largest, [](float a, float b) { return max_magnitude(a, b); });
  }
  const uint8_t scale = best_scale(scale_candidates(kRule, largest, outer), [&](uint8_t candidate) {
    const float error = block_error(kRule, values, candidate, outer);
    return args.tiles ? across_tile(error, [](float a, float b) { return a + b; }) : error;
  });
  args.block_scales[block] = scale;
  reinterpret_cast<uint64_t*>(args.codes)[block] = encode_block(kRule, values, scale, outer);
}

// One thread for each eight values of a row.
__global__ void __launch_bounds__(kThreads)
    quantize_octets(Matrix x, const float* amax, uint64_t* out) {
  const int64_t octet = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = octet / (x.k / kOctet);
  if (row >= x.rows) return;
  const Floats8 values = cuda::load_floats(x.bf16 + octet * kOctet);
  const float encode = fp8_encode_scale(amax[row]);
  uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) bytes |= uint64_t{encode_e4m3(values[i] * encode)} << (8 * i);
  out[octet] = bytes;
}

LaunchShape shape_for(int64_t threads) {
  return {.grid = static_cast<unsigned>(ceil_div(threads, kThreads)), .block = kThreads};
}

class CudaFormatKernels final : public FormatKernels {
 public:
  void amax(const Matrix& x, bool per_row, float* out, Stream stream) const override {
    if (per_row) {
      launch("amax", row_amax, shape_for(x.rows * kWarpLanes), stream, x, out);
      return;
    }
    check(cudaMemsetAsync(out, 0, sizeof(float), static_cast<cudaStream_t>(stream)), "amax");
    const int64_t blocks = ceil_div(x.rows * x.k, kThreads * kOctet);
    launch("amax", matrix_amax, one_wave(matrix_amax, kThreads, blocks), stream, x, out);
  }

  void quantize_fp8(const Matrix& x, const float* amax, uint8_t* out,
                    Stream stream) const override {
    launch("quantize", quantize_octets, shape_for(x.rows * x.k / kOctet), stream, x, amax,
           reinterpret_cast<uint64_t*>(out));
  }

  void quantize(const QuantizeArgs& args, Stream stream) const override {
    if (args.feedback.lines != nullptr) return quantize_with_feedback(args, stream);
    const auto kernel = args.rule == Rule::kMax           ? quantize_blocks<Rule::kMax>
                        : args.rule == Rule::kFourOverSix ? quantize_blocks<Rule::kFourOverSix>
                                                          : quantize_blocks<Rule::kFp8Exact>;
    launch("quantize", kernel, shape_for(args.x.rows * args.x.k / kBlockSize), stream, args);
  }
};

}  // namespace

const FormatKernels& format_kernels() {
  static const CudaFormatKernels kernels;
  return kernels;
}

}  // namespace minite::cuda
