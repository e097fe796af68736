#include "ops/linear_backward.h"

#include <ATen/cpu/Utils.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "ops/gradient_rounding.h"
#include "ops/profile.h"
#include "ops/row_backward.h"

namespace minite {
namespace {

// Without BF16 instructions, torch's BF16 GEMM is several times slower than its FP32 one.
at::ScalarType multiply_type(c10::Device device) {
  static const bool cpu_has_bf16 = [] {
    const auto features = at::cpu::get_cpu_capabilities();
    const auto found = features.find("avx512_bf16");
    return found != features.end() && found->second.toBool();
  }();
  return !device.is_cpu() || cpu_has_bf16 ? at::kBFloat16 : at::kFloat;
}

at::Tensor add_to(const at::Tensor& total, const at::Tensor& part) {
  return total.defined() ? total.add_(part) : part.to(at::kFloat);
}

// total + a * b in FP32, in place if `total` is defined.
at::Tensor add_product(at::Tensor total, const at::Tensor& a, const at::Tensor& b) {
  if (a.is_cuda()) {
    return total.defined() ? at::addmm_out(total, total, a, b, at::kFloat)
                           : at::mm(a, b, at::kFloat);
  }
  if (total.defined() && a.scalar_type() == at::kFloat) return total.addmm_(a, b);
  return add_to(total, a.mm(b));
}

// The operands of dX = dY W and of dW = dY^T X, each in any float type.
struct Operands {
  at::Tensor grad_for_input{};
  at::Tensor weight{};
  at::Tensor grad_for_weight{};
  at::Tensor values{};
};

LinearGradients multiply_out(const Operands& operands, const LinearBackwardInput& input) {
  const ProfileRange range("minite::gemm");
  const at::ScalarType type = multiply_type(input.grad_output.device());
  LinearGradients result;
  if (input.wants_input) {
    result.input = operands.grad_for_input.to(type).mm(operands.weight.to(type)).to(at::kBFloat16);
  }
  if (input.wants_weight) {
    result.weight = add_product(input.grad_weight, operands.grad_for_weight.to(type).t(),
                                operands.values.to(type));
  }
  return result;
}

at::Tensor plain_weight(const Linear& linear, std::span<const at::Tensor> masters) {
  if (linear.backward_weight.defined()) return linear.backward_weight;
  if (linear.policy.weights == NumberType::kBf16) return linear.weight;
  at::Tensor weight = allocate({linear.n, linear.k}, at::kBFloat16, linear.engine.device);
  stack_rows(weight, masters);
  return weight;
}

// The numbers that the forward GEMM saw.
at::Tensor rounded_values(const Linear& linear, const at::Tensor& values) {
  const LinearPolicy& policy = linear.policy;
  if (policy.activations == NumberType::kBf16) return values;
  const at::Tensor amax =
      linear.input_amax.defined()
          ? linear.input_amax
          : amax_of(linear.engine, values, policy.activation_outer == Outer::kRow);
  if (policy.activations == NumberType::kFp8) return round_to_fp8(values, amax);
  return round_to_nvfp4(linear.engine, values, amax, policy.rule);
}

// a * b^T for E4M3 bytes [m, k] and [n, k], times both multipliers.
at::Tensor fp8_product(const at::Tensor& a, const at::Tensor& a_multiplier, const at::Tensor& b,
                       const at::Tensor& b_multiplier, at::ScalarType type) {
  const ProfileRange range("minite::gemm");
  const at::Tensor left = a.view(at::kFloat8_e4m3fn);
  const at::Tensor right = b.view(at::kFloat8_e4m3fn).t();
  if (a.is_cuda()) {
    return at::_scaled_mm(left, right, a_multiplier, b_multiplier, {}, {}, type,
                          /*use_fast_accum=*/true);
  }
  return left.to(at::kFloat)
      .mm(right.to(at::kFloat))
      .mul_(a_multiplier)
      .mul_(b_multiplier)
      .to(type);
}

// Row multipliers are a fixed share of each row's amax, which saves a pass over the values.
at::Tensor values_amax(const Linear& linear, const LinearBackwardInput& input) {
  if (linear.policy.activations != NumberType::kNvfp4 || linear.input_amax.defined() ||
      !input.multipliers.defined()) {
    return amax_of(linear.engine, input.values, /*per_row=*/false);
  }
  return input.multipliers.amax(0, /*keepdim=*/true).mul_(rule_range(linear.policy.rule));
}

LinearGradients fp8_backward(const Linear& linear, const LinearBackwardInput& input) {
  const Engine& engine = linear.engine;
  const at::Tensor amax = input.grad_amax.defined()
                              ? input.grad_amax
                              : amax_of(engine, input.grad_output, /*per_row=*/false);
  const Fp8Copies grad =
      cast_fp8(engine, input.grad_output, amax, input.wants_input, input.wants_weight);
  LinearGradients result;
  if (input.wants_input) {
    result.input = fp8_product(grad.plain, grad.multiplier, linear.backward_weight,
                               linear.backward_multiplier, at::kBFloat16);
  }
  if (input.wants_weight) {
    const Fp8Copies values =
        cast_fp8(engine, input.values, values_amax(linear, input), false, true);
    result.weight =
        add_to(input.grad_weight, fp8_product(grad.transposed, grad.multiplier, values.transposed,
                                              values.multiplier, at::kFloat));
  }
  return result;
}

// Blocks run along each product's summed dimension, so the weight's gradient takes transposes.
Operands nvfp4_operands(const Linear& linear, const LinearBackwardInput& input) {
  const Engine& engine = linear.engine;
  Operands operands{.weight = linear.backward_weight};
  if (input.wants_input) operands.grad_for_input = round_stochastically(engine, input.grad_output);
  if (input.wants_weight) {
    operands.grad_for_weight = round_stochastically(engine, mix_tokens(input.grad_output)).t();
    const at::Tensor values = mix_tokens(input.values);
    operands.values =
        round_to_nvfp4(engine, values, amax_of(engine, values, false), Rule::kMax).t();
  }
  return operands;
}

}  // namespace

void allocate_backward_weight(Linear& linear, Copies copies) {
  if (copies == Copies::kNone) return;
  const BackwardMode mode = linear.policy.backward;
  const c10::Device device = linear.engine.device;
  const bool quantised = linear.policy.weights == NumberType::kNvfp4;
  if (mode == BackwardMode::kFp8) {
    linear.backward_weight = allocate({linear.k, linear.n}, at::kByte, device);
    linear.backward_multiplier = allocate({1}, at::kFloat, device);
  } else if (mode == BackwardMode::kNvfp4 ||
             (quantised && (mode == BackwardMode::kDequantized || copies == Copies::kAll))) {
    linear.backward_weight = allocate({linear.n, linear.k}, at::kBFloat16, device);
  }
}

void fill_backward_weight(const Linear& linear, const at::Tensor& rounded, const Codes& codes,
                          const at::Tensor& amax) {
  const at::Tensor& copy = linear.backward_weight;
  if (!copy.defined() || copy.is_same(rounded)) return;
  const Engine& engine = linear.engine;
  const LinearPolicy& policy = linear.policy;
  const auto whole_amax = [&] {
    return amax.defined() ? amax.amax(0, /*keepdim=*/true) : amax_of(engine, rounded, false);
  };
  if (policy.backward == BackwardMode::kFp8) {
    cast_fp8(engine, rounded, whole_amax(),
             {.transposed = copy, .multiplier = linear.backward_multiplier});
  } else if (amax.defined() &&
             (policy.backward == BackwardMode::kDequantized || policy.weight_tiles)) {
    copy.copy_(dequantize(codes, amax, policy.rule));
  } else {
    copy.copy_(round_to_nvfp4(engine, rounded.t().contiguous(), whole_amax(), policy.rule).t());
  }
}

LinearGradients linear_backward(const Linear& linear, const LinearBackwardInput& input) {
  const at::Tensor& grad = input.grad_output;
  const BackwardMode mode = linear.policy.backward;
  if (grad.size(0) == 0) {
    return {
        allocate({0, linear.k}, at::kBFloat16, grad.device()),
        add_to(input.grad_weight, allocate_zeros({linear.n, linear.k}, at::kFloat, grad.device()))};
  }
  if (mode == BackwardMode::kFp8) return fp8_backward(linear, input);
  if (mode == BackwardMode::kNvfp4) return multiply_out(nvfp4_operands(linear, input), input);
  const bool rounded = mode == BackwardMode::kDequantized && input.wants_weight;
  return multiply_out({grad, plain_weight(linear, input.masters), grad,
                       rounded ? rounded_values(linear, input.values) : input.values},
                      input);
}

}  // namespace minite
