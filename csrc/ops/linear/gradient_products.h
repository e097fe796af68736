// The two GEMMs of a linear layer's backward pass, for one weight or for a group of experts.
// They are free of the zero-gap rules, so torch runs them unless the back end has its own.
#pragma once

#include "ops/rows/routing.h"
#include "ops/rows/row_backward.h"

namespace minite {

// The faster of BF16 and FP32.
at::ScalarType multiply_type(c10::Device device);

// total + part in FP32, in place if `total` is defined.
at::Tensor add_to(const Engine& engine, const at::Tensor& total, const at::Tensor& part);

// In all of these, `ends` is undefined for one weight. For experts it is int32 [num_experts], where
// each one's rows end, and weights and their gradients have a leading dimension of experts.

// BF16 grad * weight.
at::Tensor input_gradient(const at::Tensor& grad, const at::Tensor& weight, const at::Tensor& ends);

// add_to(total, grad^T * values).
at::Tensor add_weight_gradient(const Engine& engine, const at::Tensor& total,
                               const at::Tensor& grad, const at::Tensor& values,
                               const at::Tensor& ends);

// From grad.plain and weight.transposed.
at::Tensor fp8_input_gradient(const Engine& engine, const Fp8Copies& grad, const Fp8Copies& weight,
                              const Groups& groups);

// From the transposed copies, whose experts are those of pad_groups().
at::Tensor add_fp8_weight_gradient(const Engine& engine, const at::Tensor& total,
                                   const Fp8Copies& grad, const Fp8Copies& values,
                                   const at::Tensor& ends);

// Rows laid out so that each expert has whole tiles, and at least one: blocks along the rows then
// stay within an expert, and torch's FP8 GEMM refuses an empty sum. All int32.
struct PaddedGroups {
  at::Tensor ends{};
  at::Tensor rows{};     // the row in each place, or -1
  at::Tensor sources{};  // its token, or -1
};

// All undefined for one weight. It does not wait for the device.
PaddedGroups pad_groups(const Groups& groups, int64_t rows);

}  // namespace minite
