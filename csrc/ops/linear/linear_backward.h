// A linear layer's backward pass. It is straight-through (quantising counts as the identity) and
// free of the zero-gap rules, so torch runs its GEMMs.
#pragma once

#include "ops/linear/linear.h"

namespace minite {

// The bytes that a layer's copy for the backward pass takes for each element. 0 if it keeps none.
int64_t backward_copy_width(const LinearPolicy& policy, Copies copies);

// Whether a layer without a copy needs its masters' values, beside its packed weight.
bool backward_reads_masters(const LinearPolicy& policy);

// The weight as the layer's backward mode needs it. `rounded` is the BF16 weight; `codes` and
// `amax` are its quantised form, if it has one.
void allocate_backward_weight(Linear& linear, Copies copies);
void fill_backward_weight(const Linear& linear, const at::Tensor& rounded, const Codes& codes,
                          const at::Tensor& amax);

struct LinearBackwardInput {
  at::Tensor values{};                    // the forward pass's BF16 input, [rows, k]
  at::Tensor gate_up{};                   // in place of values: what SwiGLU makes them from
  at::Tensor multipliers{};               // that input's, if it was quantised
  at::Tensor agreed_amax{};               // as prepare_input took it
  Groups groups{};                        // with experts
  at::Tensor grad_output{};               // BF16 [rows, n]
  at::Tensor grad_amax{};                 // of grad_output, if its producer knows it
  std::span<const at::Tensor> masters{};  // the parts that were packed
  bool wants_input = true;
  bool wants_weight = true;
  at::Tensor grad_weight{};  // if defined, the weight's gradient is added to it
};

struct LinearGradients {
  at::Tensor input;   // BF16 [rows, k], with the rows of grad_output
  at::Tensor weight;  // FP32, of the layer's shape
};

// What a BF16 product multiplies grad_output by for the weight's gradient, row for row.
at::Tensor weight_gradient_values(const Linear& linear, const LinearBackwardInput& input);

LinearGradients linear_backward(const Linear& linear, const LinearBackwardInput& input);

}  // namespace minite
