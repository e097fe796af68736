// Block-scaled FP4 products through cuBLASLt.
#pragma once

#include "kernels/cuda/blackwell/layout.h"
#include "kernels/gemm_backend.h"

namespace minite::cuda::blackwell {

// The most rows of either operand in one product. They bound the memory that its sums take.
inline constexpr int64_t kMaxTokens = 2048;
inline constexpr int64_t kMaxFeatures = 8192;

// `count` rows of a matrix from row `first`, which starts a tile.
struct Rows {
  const void* matrix;
  Layout layout;
  int64_t first;
  int64_t count;
};

// The sums of code * block scale products, [tokens.count, features.count]. They last until the
// stream's next call. Both counts must be multiples of 16.
const float* block_scaled_sums(const Rows& features, const Rows& tokens, Stream stream);

}  // namespace minite::cuda::blackwell
