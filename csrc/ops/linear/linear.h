// A linear layer under a policy: its packed weight and its forward pass.
// These functions trust their arguments; the bindings check them.
#pragma once

#include <functional>
#include <span>

#include "ops/linear/quantize.h"
#include "ops/rows/routing.h"
#include "ops/runtime/engine.h"
#include "ops/runtime/tensors.h"
#include "recipe/recipe.h"

namespace minite {

LinearFormat format_of(const LinearPolicy& policy, bool grouped);

// What a layer keeps beside its packed weight, for the backward pass.
enum class Copies : uint8_t {
  kNone,         // no backward pass
  kFromMasters,  // none: each backward pass makes what it needs, as the masters may be sharded
  kNeeded,       // those that its backward mode cannot make cheaply from the masters
  kAll,          // a BF16 copy too, which saves a cast in each backward pass
};

// With experts, each tensor but input_amax has a leading dimension of them, and there is no bias.
struct Linear {
  LinearPolicy policy{};
  Engine engine{};
  int64_t n = 0;
  int64_t k = 0;
  int64_t experts = 0;
  bool grouped = false;      // in the layout for experts
  at::Tensor weight{};       // BF16 [n, k], or bytes in the back end's layout
  at::Tensor multipliers{};  // FP32 [n], with quantised weights
  at::Tensor bias{};         // BF16 [n], optional
  at::Tensor input_amax{};   // FP32 [1], with a static activation scale
  bool calibrating = false;  // inputs raise input_amax

  at::Tensor backward_weight{};      // BF16 [n, k], or E4M3 bytes [k, n]; optional
  at::Tensor backward_multiplier{};  // FP32 [1], with E4M3

  [[nodiscard]] LinearFormat format() const { return format_of(policy, grouped); }
  [[nodiscard]] int64_t learner_bytes() const;
  [[nodiscard]] int64_t total_rows() const { return std::max<int64_t>(experts, 1) * n; }
  // [n, k], after the number of experts if there are any.
  [[nodiscard]] std::vector<int64_t> shape() const { return stacked({n, k}); }
  [[nodiscard]] std::vector<int64_t> stacked(std::vector<int64_t> sizes) const;
  // Some of the experts, as a layer whose tensors are views of these.
  [[nodiscard]] Linear some_experts(int64_t first, int64_t count) const;
};

struct LinearShape {
  int64_t n = 0;
  int64_t k = 0;
  int64_t experts = 0;

  // From [n, k] or [experts, n, k].
  static LinearShape of(const std::vector<int64_t>& sizes) {
    return {sizes.end()[-2], sizes.back(), sizes.size() == 3 ? sizes.front() : 0};
  }
};

// From the bytes of one expert's packed weight to the distance between two.
inline int64_t expert_stride(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

// The hardware that runs the forward GEMM, for the user.
std::string describe_units(const Linear& linear);

// Picks the back end and allocates. Errors begin with `name`.
Linear make_linear(const std::string& name, const LinearPolicy& policy, LinearShape shape,
                   bool has_bias, Copies copies, c10::Device device);

// Calls visit(some experts, their `weights`), with as many at a time as keep a GPU busy and the
// temporary copies small.
void for_expert_batches(const Linear& linear, const at::Tensor& weights,
                        const std::function<void(const Linear&, const at::Tensor&)>& visit);

// Packs the BF16 rounding of `parts`, stacked by rows, in place. Experts come as one part. `amax`
// is what quantize_weight takes as agreed.
void pack_linear(const Linear& linear, std::span<const at::Tensor> parts,
                 const at::Tensor& amax = {}, const at::Tensor& feedback = {});

// Between a layer's quantised weight and the standard layout, in which experts follow one another.
// Neither touches the multipliers.
void pack_codes(const Linear& linear, const Codes& codes);
Codes unpack_codes(const Linear& linear);

// Codes from outside, if they have the layer's shape.
Codes checked_codes(const Checker& check, const Linear& linear, const Codes& codes);

// Writes `parts`, stacked by rows and rounded, into `out`.
void stack_rows(const at::Tensor& out, std::span<const at::Tensor> parts);

// "copy", "norm", "swiglu" or "geglu".
RowOp parse_row_op(std::string_view name);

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
  at::Tensor gate_up{};      // for a backward pass, in place of values: what SwiGLU makes them from
  Groups groups{};           // for a layer of experts
};

// `amax` is [1] or [rows]; undefined, each row has its own.
Prepared prepare_rows(const Engine& engine, LinearFormat format, const RowInput& input,
                      const at::Tensor& amax, bool keep_values);

// The amax that prepare_input would find in this input: [rows] or [1]. Undefined if it needs none.
at::Tensor own_input_amax(const Linear& linear, const RowInput& input);

// prepare_rows with the activation scale that the layer's policy asks for. If the input is only
// some columns of its rows, `agreed` is the largest own_input_amax over all of them.
Prepared prepare_input(const Linear& linear, const RowInput& input, bool keep_values,
                       const at::Tensor& agreed = {});

// BF16 [rows, n], with a row for each of input.groups.sources if there are any.
at::Tensor multiply(const Linear& linear, const Prepared& input);

}  // namespace minite
