// One packed linear layer as a torch class: what the modules of minite.nn run.
#include <torch/custom_class.h>

#include "ops/bindings/common.h"
#include "ops/linear/linear_backward.h"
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
    pack_linear(linear_, {&weight, 1}, checker().optional("amax", amax, at::kFloat, {1}));
    if (bias) linear_.bias.copy_(*bias);
  }

  [[nodiscard]] at::Tensor forward(const Inputs& inputs) const {
    const OpScope scope(linear_.engine.device);
    Prepared prepared = prepare_input(linear_, row_input(inputs), /*keep_values=*/false);
    prepared.groups = groups(inputs);
    return multiply(linear_, prepared);
  }

  // The gradients of x (of its rows, with sources), the weight and the gain.
  [[nodiscard]] std::vector<OptionalTensor> backward(const Inputs& inputs, const at::Tensor& weight,
                                                     const at::Tensor& grad_output,
                                                     bool wants_input, bool wants_weight) const {
    const Engine& engine = linear_.engine;
    const OpScope scope(engine.device);
    check_weight(weight);
    const RowInput input = row_input(inputs);
    const Groups grouped = groups(inputs);
    const int64_t rows = (grouped.sources.defined() ? grouped.sources : input.x).size(0);
    const LinearGradients grad = linear_backward(
        linear_,
        {.values = wants_weight ? prepare_rows(engine, {}, input, {}, true).values : at::Tensor(),
         .groups = grouped,
         .grad_output = checker().input("grad", grad_output, at::kBFloat16, {rows, linear_.n}),
         .masters = {&weight, 1},
         .wants_input = wants_input,
         .wants_weight = wants_weight});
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
        .def("forward", &PackedLinear::forward)
        .def("backward", &PackedLinear::backward)
        .def("input_amax", &PackedLinear::input_amax)
        .def("set_calibrating", &PackedLinear::set_calibrating);

}  // namespace
}  // namespace minite
