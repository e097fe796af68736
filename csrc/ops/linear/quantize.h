// Matrices in the standard NVFP4 layout, or in FP8. Inputs are dense [rows, k], BF16 or FP32.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/runtime/engine.h"

namespace minite {

struct Codes {
  at::Tensor codes;         // uint8 [rows, k / 2], or FP8's [rows, k]
  at::Tensor block_scales;  // uint8 [rows, k / 16], or FP8's [rows, 0]
};

Codes allocate_codes(NumberFormat format, int64_t rows, int64_t k, c10::Device device);

// FP32 [rows] or [1].
at::Tensor amax_of(const Engine& engine, const at::Tensor& x, bool per_row);

// `amax` is [rows] or [1]. `feedback` is the lines of a FeedbackTable.
Codes quantize(const Engine& engine, const at::Tensor& x, const at::Tensor& amax, Rule rule,
               bool tiles, const at::Tensor& feedback = {});

// `x` is BF16, and `amax` is [rows].
Codes quantize_fp8(const Engine& engine, const at::Tensor& x, const at::Tensor& amax);

// FP32 [rows, k], with the bits of decode_nvfp4().
at::Tensor dequantize(const Codes& codes, const at::Tensor& amax, Rule rule);

}  // namespace minite
