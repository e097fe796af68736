// Low-rank adapters (LoRA): a weight is its frozen base plus scale * B * A.
//
// A is [rank, k] and B is [n, rank], both after the number of experts if there are any.
#pragma once

#include "ops/linear/linear_backward.h"

namespace minite {

// The most terms that merge_adapter's sums hold exactly.
inline constexpr int64_t kMaxAdapterRank = 256;

struct Adapter {
  at::Tensor a;
  at::Tensor b;
  float scale = 1;
};

// Writes the BF16 rounding of base + scale * B * A into `out`. Every device gives the same bits, so
// an export holds the codes that were trained.
void merge_adapter(const at::Tensor& out, const at::Tensor& base, const Adapter& adapter);

struct AdapterGradients {
  at::Tensor input;                 // as linear_backward's
  std::vector<at::Tensor> factors;  // FP32: of A and of B, for each adapter in turn
};

// The backward pass of a layer that was packed from merged weights. `input.masters` are the bases,
// and each has one of `adapters`. No product has the size of the weight.
AdapterGradients adapter_backward(const Linear& linear, LinearBackwardInput input,
                                  std::span<const Adapter> adapters);

}  // namespace minite
