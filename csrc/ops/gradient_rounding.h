// Quantising for the backward pass. Each function takes a dense [rows, k] matrix and returns the
// values that its codes stand for, as FP32.
#pragma once

#include "ops/quantize.h"

namespace minite {

// `amax` is [rows] or [1].
at::Tensor round_to_fp8(const at::Tensor& x, const at::Tensor& amax);
at::Tensor round_to_nvfp4(const Engine& engine, const at::Tensor& x, const at::Tensor& amax,
                          Rule rule);

// NVFP4 by the rule `max` with one outer scale, where a value goes to one of its two neighbours
// with odds that keep its mean. It draws from torch's generator for the device.
at::Tensor round_stochastically(const Engine& engine, const at::Tensor& x);

// The transpose, as FP32 [k, rows padded to 16], with each run of 16 tokens multiplied by a fixed
// orthogonal matrix. That spreads outliers, and cancels in a product that sums over tokens.
at::Tensor mix_tokens(const at::Tensor& x);

}  // namespace minite
