// A linear layer under a policy: its packed weight, its forward pass and its backward pass.
// These functions trust their arguments; the bindings check them.
#pragma once

#include <span>
#include <vector>

#include "ops/engine.h"
#include "ops/tensors.h"
#include "recipe/recipe.h"

namespace minite {

LinearFormat format_of(const LinearPolicy& policy);

// What a layer keeps beside its packed weight, for the backward pass.
enum class Copies : uint8_t {
  kNone,    // no backward pass
  kNeeded,  // those that its backward mode cannot make cheaply from the masters
  kAll,     // a BF16 copy too, which saves a cast in each backward pass
};

struct Linear {
  LinearPolicy policy;
  Engine engine;
  int64_t n = 0;
  int64_t k = 0;
  at::Tensor weight;         // BF16 [n, k], or bytes in the back end's layout
  at::Tensor multipliers;    // FP32 [n], with NVFP4 weights
  at::Tensor bias;           // BF16 [n], optional
  at::Tensor input_amax;     // FP32 [1], with a static activation scale
  bool calibrating = false;  // inputs raise input_amax

  at::Tensor backward_weight;      // BF16 [n, k], or E4M3 bytes [k, n]; optional
  at::Tensor backward_multiplier;  // FP32 [1], with E4M3

  [[nodiscard]] LinearFormat format() const { return format_of(policy); }
  [[nodiscard]] int64_t learner_bytes() const;
};

// Picks the back end and allocates. Errors begin with `name`.
Linear make_linear(const std::string& name, const LinearPolicy& policy, int64_t n, int64_t k,
                   bool has_bias, Copies copies, c10::Device device);

// Packs the BF16 rounding of `parts`, stacked by rows, in place. They share one outer scale.
void pack_linear(const Linear& linear, std::span<const at::Tensor> parts);

// Writes `parts`, stacked by rows and rounded, into `out`.
void stack_rows(const at::Tensor& out, std::span<const at::Tensor> parts);

// The row-wise step in front of a linear layer; see PrepareArgs.
struct RowInput {
  RowOp op = RowOp::kCopy;
  at::Tensor x{};
  at::Tensor addend{};
  at::Tensor gain{};
  float epsilon = 0;
};

struct Prepared {
  int64_t rows = 0;
  at::Tensor sum;          // kNorm: x + addend, or x itself
  at::Tensor values;       // BF16 [rows, k]; may be undefined unless it was asked for
  at::Tensor data;         // the GEMM's operand
  at::Tensor multipliers;  // FP32 [rows], with quantised activations
};

// `amax` is one scale for all rows; undefined, each row has its own.
Prepared prepare_rows(const Engine& engine, LinearFormat format, const RowInput& input,
                      const at::Tensor& amax, bool keep_values);

// prepare_rows with the activation scale that the layer's policy asks for.
Prepared prepare_input(const Linear& linear, const RowInput& input, bool keep_values);

// BF16 [rows, n].
at::Tensor multiply(const Linear& linear, const Prepared& input);

struct LinearGradients {
  at::Tensor input;   // BF16 [rows, k]
  at::Tensor weight;  // FP32 [n, k]
  at::Tensor bias;    // FP32 [n], if the layer has one
};

struct LinearBackwardInput {
  at::Tensor values{};                    // the forward pass's BF16 input, [rows, k]
  at::Tensor grad_output{};               // BF16 [rows, n]
  std::span<const at::Tensor> masters{};  // the parts that were packed
  at::Tensor grad_amax{};                 // of grad_output, if its producer knows it
  at::Tensor grad_weight{};               // if defined, the weight's gradient is added to it
};

// Straight-through: quantising counts as the identity.
LinearGradients linear_backward(const Linear& linear, const LinearBackwardInput& input);

}  // namespace minite
