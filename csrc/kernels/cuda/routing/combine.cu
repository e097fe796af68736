// Adds up each token's expert outputs in the order of its choices, and the backward pass of that.
#include "kernels/cuda/collective.cuh"
#include "kernels/cuda/octet.cuh"
#include "kernels/cuda/routing/entries.h"

namespace minite::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kAhead = 8;  // loads in flight together

// A thread for each octet of the output.
__global__ void __launch_bounds__(kThreads) combine_kernel(CombineArgs args) {
  release_dependents();
  wait_for_inputs();
  const int64_t token = blockIdx.x;
  const int64_t column = (int64_t{blockIdx.y} * kThreads + threadIdx.x) * kOctet;
  if (column >= args.width) return;
  const int64_t at = token * args.width + column;
  Floats8 sum = args.addend != nullptr ? load_floats(args.addend + at) : Floats8{};
  for (int first = 0; first < args.top_k; first += kAhead) {
    uint4 octets[kAhead];
    float weights[kAhead];
#pragma unroll
    for (int j = 0; j < kAhead; ++j) {
      const int64_t choice = token * args.top_k + min(first + j, args.top_k - 1);
      octets[j] = load_octet(args.x + args.rows[choice] * args.width + column);
      weights[j] = args.weights != nullptr ? args.weights[choice] : 1.0F;
    }
#pragma unroll
    for (int j = 0; j < kAhead; ++j) {
      if (first + j >= args.top_k) break;
      const Floats8 x = widen_octet(octets[j]);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) sum[i] = fmaf(weights[j], x[i], sum[i]);
    }
  }
  store_octet(args.out + at, round_octet(sum));
}

// A warp for each choice.
__global__ void __launch_bounds__(kThreads) combine_backward_kernel(CombineBackwardArgs args) {
  constexpr int kWarps = kThreads / kWarpLanes;
  constexpr int kStride = kWarpLanes * kOctet;
  constexpr int kBatch = kAhead / 2;
  const CombineArgs& forward = args.forward;
  const int lane = threadIdx.x % kWarpLanes;
  uint32_t largest = 0;
  for (int64_t choice = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpLanes;
       choice < forward.tokens * forward.top_k; choice += int64_t{gridDim.x} * kWarps) {
    const int64_t start = forward.rows[choice] * forward.width;
    const Bf16* grad_out = args.grad_out + static_cast<int>(choice) / forward.top_k * forward.width;
    const float weight = forward.weights[choice];
    float dot = 0;
    for (int64_t first = lane * kOctet; first < forward.width; first += kBatch * kStride) {
      uint4 inputs[kBatch] = {};
      uint4 grads[kBatch] = {};
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (first + j * kStride >= forward.width) break;
        inputs[j] = load_octet(forward.x + start + first + j * kStride);
        grads[j] = load_octet(grad_out + first + j * kStride);
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (first + j * kStride >= forward.width) break;
        const Floats8 x = widen_octet(inputs[j]);
        Floats8 grad = widen_octet(grads[j]);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
          dot = fmaf(grad[i], x[i], dot);
          grad[i] *= weight;
        }
        const uint4 rounded = round_octet(grad);
        largest = max(largest, magnitude_bits(rounded));
        store_octet(args.grad_x + start + first + j * kStride, rounded);
      }
    }
    dot = sum_lanes<kWarpLanes>(dot);
    if (lane == 0) args.grad_weights[choice] = dot;
  }
  if (args.amax != nullptr) raise_amax(args.amax, __uint_as_float(largest));
}

}  // namespace

void combine(const CombineArgs& args, Stream stream) {
  launch("combine", combine_kernel,
         {.grid = dim3(args.tokens, ceil_div(args.width, kThreads * kOctet)),
          .block = kThreads,
          .overlap = true},
         stream, args);
}

void combine_backward(const CombineBackwardArgs& args, Stream stream) {
  const int64_t blocks = ceil_div(args.forward.tokens * args.forward.top_k, kThreads / kWarpLanes);
  launch("combine backward", combine_backward_kernel,
         one_wave(combine_backward_kernel, kThreads, blocks), stream, args);
}

}  // namespace minite::cuda
