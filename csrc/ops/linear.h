// A linear layer under a policy: its packed weight and its forward pass.
// These functions trust their arguments; the bindings check them.
#pragma once

#include <span>

#include "ops/engine.h"
#include "ops/quantize.h"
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
  LinearPolicy policy{};
  Engine engine{};
  int64_t n = 0;
  int64_t k = 0;
  at::Tensor weight{};       // BF16 [n, k], or bytes in the back end's layout
  at::Tensor multipliers{};  // FP32 [n], with NVFP4 weights
  at::Tensor bias{};         // BF16 [n], optional
  at::Tensor input_amax{};   // FP32 [1], with a static activation scale
  bool calibrating = false;  // inputs raise input_amax

  at::Tensor backward_weight{};      // BF16 [n, k], or E4M3 bytes [k, n]; optional
  at::Tensor backward_multiplier{};  // FP32 [1], with E4M3

  [[nodiscard]] LinearFormat format() const { return format_of(policy); }
  [[nodiscard]] int64_t learner_bytes() const;
};

// The hardware that runs the forward GEMM, for the user.
std::string describe_units(const Linear& linear);

// Picks the back end and allocates. Errors begin with `name`.
Linear make_linear(const std::string& name, const LinearPolicy& policy, int64_t n, int64_t k,
                   bool has_bias, Copies copies, c10::Device device);

// Packs the BF16 rounding of `parts`, stacked by rows, in place. They share one outer scale, which
// `amax` sets if it is defined.
void pack_linear(const Linear& linear, std::span<const at::Tensor> parts,
                 const at::Tensor& amax = {});

// Between a layer's NVFP4 weight and the standard layout. Neither touches the multipliers.
void pack_codes(const Linear& linear, const Codes& codes);
Codes unpack_codes(const Linear& linear);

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
  at::Tensor sum{};          // kNorm: x + addend, or x itself
  at::Tensor values{};       // BF16 [rows, k]; may be undefined unless it was asked for
  at::Tensor data{};         // the GEMM's operand
  at::Tensor multipliers{};  // FP32 [rows], with quantised activations
};

// `amax` is one scale for all rows; undefined, each row has its own.
Prepared prepare_rows(const Engine& engine, LinearFormat format, const RowInput& input,
                      const at::Tensor& amax, bool keep_values);

// prepare_rows with the activation scale that the layer's policy asks for.
Prepared prepare_input(const Linear& linear, const RowInput& input, bool keep_values);

// BF16 [rows, n].
at::Tensor multiply(const Linear& linear, const Prepared& input);

}  // namespace minite
