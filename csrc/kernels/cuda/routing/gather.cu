// Sends tokens to their experts' rows by copying their prepared operands.
#include "kernels/cuda/collective.cuh"
#include "kernels/cuda/families.h"

namespace minite::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kAhead = 4;  // loads in flight together

// A warp for each row.
__global__ void __launch_bounds__(kThreads) gather_rows(GroupedGemmArgs args, int row_vectors) {
  release_dependents();
  wait_for_inputs();
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpLanes;
  if (row >= args.gemm.rows) return;
  const int lane = threadIdx.x % kWarpLanes;
  const int64_t token = args.sources[row];
  const Operand& x = args.gemm.x;
  const float multiplier = x.multipliers != nullptr ? x.multipliers[token] : 1.0F;
  const uint4* from = static_cast<const uint4*>(x.data) + token * row_vectors;
  uint4* to = static_cast<uint4*>(args.gathered.data) + row * row_vectors;
  for (int first = lane; first < row_vectors; first += kAhead * kWarpLanes) {
    uint4 vectors[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      vectors[i] = from[min(first + i * kWarpLanes, row_vectors - 1)];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i * kWarpLanes < row_vectors) to[first + i * kWarpLanes] = vectors[i];
    }
  }
  if (x.multipliers != nullptr && lane == 0) args.gathered.multipliers[row] = multiplier;
}

}  // namespace

GroupedGemmArgs gather_operand(GroupedGemmArgs args, int64_t row_bytes, Stream stream) {
  if (args.sources == nullptr) return args;
  launch("gather", gather_rows,
         {.grid = static_cast<unsigned>(ceil_div(args.gemm.rows, kThreads / kWarpLanes)),
          .block = kThreads,
          .overlap = true},
         stream, args, static_cast<int>(row_bytes / sizeof(uint4)));
  Operand& x = args.gemm.x;
  x = {args.gathered.data, x.multipliers != nullptr ? args.gathered.multipliers : nullptr};
  args.sources = nullptr;
  return args;
}

}  // namespace minite::cuda
