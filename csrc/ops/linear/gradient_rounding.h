// Quantising for the backward pass. Each function takes a dense BF16 [rows, k] matrix and returns
// the values that its codes stand for, as BF16.
#pragma once

#include "ops/linear/quantize.h"

namespace minite {

// `amax` is [rows] or [1].
at::Tensor round_to_fp8(const at::Tensor& x, const at::Tensor& amax);

// See RoundArgs.
struct Rounding {
  Rule rule = Rule::kMax;
  at::Tensor amax{};  // [rows] or [1]; undefined: that of the whole matrix
  bool down_columns = false;
  bool stochastic = false;  // draws from torch's generator for the device
};

at::Tensor round_to_nvfp4(const Engine& engine, const at::Tensor& x, const Rounding& rounding);

// Pads the rows to a multiple of 16, and multiplies each run of 16 by a fixed orthogonal matrix.
// That spreads outliers, and cancels in a product that sums over rows. It multiplies in `type`.
at::Tensor mix_rows(const at::Tensor& x, at::ScalarType type);

}  // namespace minite
