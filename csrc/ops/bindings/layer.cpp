// One packed linear layer as a torch class: what the modules of minite.nn run.
#include <torch/custom_class.h>

#include "ops/bindings/common.h"
#include "ops/linear/linear_backward.h"
#include "ops/linear/weight_codes.h"
#include "ops/rows/row_backward.h"

namespace minite {
namespace {

// x, then the norm's gain, then a grouped layer's offsets and sources, which the caller vouches
// for.
using Inputs = std::tuple<at::Tensor, OptionalTensor, OptionalTensor, OptionalTensor>;

class PackedLinear : public torch::CustomClassHolder {
 public:
  PackedLinear(std::string name, Linear linear, RowOp op, double epsilon)
      : name_(std::move(name)),
        linear_(std::move(linear)),
        op_(op),
        epsilon_(static_cast<float>(epsilon)) {}

  static c10::intrusive_ptr<PackedLinear> create(const std::string& name, const TextFields& fields,
                                                 const std::vector<int64_t>& shape, bool has_bias,
                                                 const std::string& op, double epsilon,
                                                 c10::Device device) {
    const OpScope scope(device);
    const LinearPolicy policy = read_policy(fields);
    TORCH_CHECK_VALUE(shape.size() == 2 || shape.size() == 3, name,
                      ": the weight must have 2 or 3 dimensions, got ", shape.size());
    return c10::make_intrusive<PackedLinear>(
        name, make_linear(name, policy, LinearShape::of(shape), has_bias, Copies::kNeeded, device),
        parse_row_op(op), epsilon);
  }

  void pack(const at::Tensor& weight, const OptionalTensor& bias, const OptionalTensor& amax) {
    const OpScope scope(linear_.engine.device);
    check_weight(weight);
    const std::vector<int64_t> scales =
        linear_.stacked({linear_.policy.weight_outer == Outer::kRow ? linear_.n : 1});
    pack_linear(linear_, {&weight, 1}, checker().optional("amax", amax, at::kFloat, scales));
    if (bias) linear_.bias.copy_(*bias);
  }

  // What pack() and forward() would find for themselves, for shards to agree on.
  [[nodiscard]] OptionalTensor own_weight_amax(const at::Tensor& weight) const {
    const OpScope scope(linear_.engine.device);
    check_weight(weight);
    if (linear_.policy.weights == NumberType::kBf16) return {};
    return weight_amax(linear_.engine, linear_.policy, dense(weight.to(at::kBFloat16)));
  }

  [[nodiscard]] OptionalTensor own_rows_amax(const Inputs& inputs) const {
    const OpScope scope(linear_.engine.device);
    return if_defined(own_input_amax(linear_, row_input(inputs)));
  }

  // The codes, block scales and multipliers that forward() reads, in the standard layout.
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor, at::Tensor> unpack() const {
    const OpScope scope(linear_.engine.device);
    TORCH_CHECK_VALUE(linear_.multipliers.defined(), name_, ": bf16 weights have no codes");
    const Codes codes = unpack_codes(linear_);
    return {codes.codes, codes.block_scales, linear_.multipliers.flatten().clone()};
  }

  [[nodiscard]] at::Tensor forward(const Inputs& inputs, const OptionalTensor& amax) const {
    const OpScope scope(linear_.engine.device);
    const RowInput input = row_input(inputs);
    Prepared prepared = prepare_input(linear_, input, /*keep_values=*/false, agreed(input, amax));
    prepared.groups = groups(inputs);
    return multiply(linear_, prepared);
  }

  // The gradients of x (of its rows, with sources), the weight and the gain. The weight's is added
  // to `total`, if there is one.
  [[nodiscard]] std::vector<OptionalTensor> backward(const Inputs& inputs, const at::Tensor& weight,
                                                     const at::Tensor& grad_output,
                                                     bool wants_input, bool wants_weight,
                                                     const OptionalTensor& amax,
                                                     const OptionalTensor& total) const {
    const Engine& engine = linear_.engine;
    const OpScope scope(engine.device);
    check_weight(weight);
    if (total) checker().output("the total", *total, at::kFloat, linear_.shape());
    const RowInput input = row_input(inputs);
    const Groups grouped = groups(inputs);
    const int64_t rows = (grouped.sources.defined() ? grouped.sources : input.x).size(0);
    const LinearGradients grad = linear_backward(
        linear_,
        {.values = wants_weight ? prepare_rows(engine, {}, input, {}, true).values : at::Tensor(),
         .agreed_amax = agreed(input, amax),
         .groups = grouped,
         .grad_output = checker().input("grad", grad_output, at::kBFloat16, {rows, linear_.n}),
         .masters = {&weight, 1},
         .wants_input = wants_input,
         .wants_weight = wants_weight,
         .grad_weight = total.value_or(at::Tensor())});
    at::Tensor grad_x = grad.input;
    at::Tensor grad_gain;
    if (wants_input && op_ == RowOp::kNorm) {
      grad_gain = allocate_zeros({linear_.k}, at::kFloat, engine.device);
      grad_x = norm_backward(engine, {input.x, input.gain, epsilon_, grad.input, {}, grad_gain});
    } else if (wants_input && is_gated(op_)) {
      grad_x = swiglu_backward(engine, op_, input.x, grad.input, {});
    }
    return {if_defined(grad_x), if_defined(grad.weight), if_defined(grad_gain)};
  }

  [[nodiscard]] OptionalTensor input_amax() const { return if_defined(linear_.input_amax); }
  void set_calibrating(bool calibrating) { linear_.calibrating = calibrating; }

 private:
  [[nodiscard]] Checker checker() const { return {name_, linear_.engine.device}; }

  void check_weight(const at::Tensor& weight) const {
    checker().form("the weight", weight, weight.scalar_type(), linear_.shape());
  }

  [[nodiscard]] RowInput row_input(const Inputs& inputs) const {
    const auto& [x, gain, offsets, sources] = inputs;
    TORCH_CHECK_VALUE(gain.has_value() == (op_ == RowOp::kNorm), name_, ": only a norm has a gain");
    const int64_t width = is_gated(op_) ? 2 * linear_.k : linear_.k;
    return {.op = op_,
            .x = checker().input("the input", x, at::kBFloat16, {kAnySize, width}),
            .gain = checker().optional("the gain", gain, at::kBFloat16, {linear_.k}),
            .epsilon = epsilon_};
  }

  [[nodiscard]] at::Tensor agreed(const RowInput& input, const OptionalTensor& amax) const {
    const bool one = linear_.policy.activation_outer == Outer::kTensor;
    return checker().optional("amax", amax, at::kFloat, {one ? 1 : input.x.size(0)});
  }

  [[nodiscard]] Groups groups(const Inputs& inputs) const {
    const auto& [x, gain, offsets, sources] = inputs;
    TORCH_CHECK_VALUE(offsets ? linear_.experts > 0 : linear_.experts == 0 && !sources, name_,
                      ": only a grouped layer has offsets");
    return {checker().optional("offsets", offsets, at::kInt, {linear_.experts + 1}),
            checker().optional("sources", sources, at::kInt, {kAnySize})};
  }

  std::string name_;
  Linear linear_;
  RowOp op_;
  float epsilon_;
};

[[maybe_unused]] const auto kLayerRegistered =
    torch::class_<PackedLinear>("minite", "PackedLinear")
        .def_static("create", &PackedLinear::create)
        .def("pack", &PackedLinear::pack)
        .def("own_weight_amax", &PackedLinear::own_weight_amax)
        .def("own_rows_amax", &PackedLinear::own_rows_amax)
        .def("unpack", &PackedLinear::unpack)
        .def("forward", &PackedLinear::forward)
        .def("backward", &PackedLinear::backward)
        .def("input_amax", &PackedLinear::input_amax)
        .def("set_calibrating", &PackedLinear::set_calibrating);

}  // namespace
}  // namespace minite
