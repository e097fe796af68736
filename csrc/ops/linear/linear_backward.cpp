#include "ops/linear/linear_backward.h"

#include "ops/linear/gradient_products.h"
#include "ops/linear/gradient_rounding.h"
#include "ops/linear/weight_codes.h"

namespace minite {
namespace {

at::Tensor plain_weight(const Linear& linear, std::span<const at::Tensor> masters) {
  if (linear.backward_weight.defined()) return linear.backward_weight;
  if (linear.policy.weights == NumberType::kBf16) return linear.weight;
  if (masters.size() == 1) return masters.front().to(at::kBFloat16).contiguous();
  at::Tensor weight = allocate(linear.shape(), at::kBFloat16, linear.engine.device);
  stack_rows(weight, masters);
  return weight;
}

at::Tensor values_of(const Linear& linear, const LinearBackwardInput& input) {
  if (input.values.defined()) return input.values;
  return prepare_rows(linear.engine, {}, {.op = RowOp::kSwiGlu, .x = input.gate_up}, {}, true)
      .values;
}

// The numbers that the forward GEMM saw.
at::Tensor rounded_values(const Linear& linear, const at::Tensor& values,
                          const at::Tensor& agreed) {
  const LinearPolicy& policy = linear.policy;
  if (policy.activations == NumberType::kBf16) return values;
  at::Tensor amax = linear.input_amax.defined() ? linear.input_amax : agreed;
  if (!amax.defined())
    amax = amax_of(linear.engine, values, policy.activation_outer == Outer::kRow);
  if (policy.activations == NumberType::kFp8) return round_to_fp8(values, amax);
  return round_to_nvfp4(linear.engine, values, {policy.rule, amax});
}

LinearGradients bf16_backward(const Linear& linear, const LinearBackwardInput& input) {
  const at::Tensor ends = input.groups.ends();
  LinearGradients result;
  if (input.wants_input) {
    result.input = input_gradient(input.grad_output, plain_weight(linear, input.masters), ends);
  }
  if (input.wants_weight) {
    const at::Tensor values = weight_gradient_values(linear, input);
    result.weight =
        add_weight_gradient(linear.engine, input.grad_weight, input.grad_output, values, ends);
  }
  return result;
}

// Row multipliers are a fixed share of each row's amax. That saves a pass over the values, and
// with SwiGLU they then need not exist at all.
Fp8Source values_source(const Linear& linear, const LinearBackwardInput& input,
                        const at::Tensor& sources) {
  if (linear.input_amax.defined() || !input.multipliers.defined()) {
    const at::Tensor values = values_of(linear, input);
    return {values, amax_of(linear.engine, values, /*per_row=*/false), sources};
  }
  const bool swiglu = !input.values.defined();
  const bool fp8 = linear.policy.activations == NumberType::kFp8;
  at::Tensor amax = input.multipliers.amax(0, /*keepdim=*/true)
                        .mul_(fp8 ? kE4M3Max : rule_range(linear.policy.rule));
  if (fp8) amax = amax.to(at::kBFloat16).to(at::kFloat);  // restores its last bit
  return {swiglu ? input.gate_up : input.values, amax, sources, swiglu};
}

LinearGradients fp8_backward(const Linear& linear, const LinearBackwardInput& input) {
  const Engine& engine = linear.engine;
  const at::Tensor amax = input.grad_amax.defined()
                              ? input.grad_amax
                              : amax_of(engine, input.grad_output, /*per_row=*/false);
  const PaddedGroups padded =
      input.wants_weight ? pad_groups(input.groups, input.grad_output.size(0)) : PaddedGroups{};
  const Fp8Copies grad = cast_fp8(engine, {input.grad_output, amax, padded.rows}, input.wants_input,
                                  input.wants_weight);
  LinearGradients result;
  if (input.wants_input) {
    result.input = fp8_input_gradient(
        engine, grad,
        {.transposed = linear.backward_weight, .multiplier = linear.backward_multiplier},
        input.groups);
  }
  if (input.wants_weight) {
    const Fp8Copies values =
        cast_fp8(engine, values_source(linear, input, padded.sources), false, true);
    result.weight = add_fp8_weight_gradient(engine, input.grad_weight, grad, values, padded.ends);
  }
  return result;
}

// Blocks run along each product's summed dimension: for the weight's gradient, down the columns.
LinearGradients nvfp4_backward(const Linear& linear, const LinearBackwardInput& input) {
  const Engine& engine = linear.engine;
  LinearGradients result;
  if (input.wants_input) {
    result.input = input_gradient(round_to_nvfp4(engine, input.grad_output, {.stochastic = true}),
                                  linear.backward_weight, input.groups.ends());
  }
  if (!input.wants_weight) return result;
  const auto rounded = [&](at::Tensor x, const at::Tensor& places, bool stochastic) {
    if (places.defined()) {
      x = x.index_select(0, places.clamp_min(0)).masked_fill_(places.lt(0).unsqueeze(1), 0);
    }
    return round_to_nvfp4(engine, mix_rows(x, multiply_type(engine.device)),
                          {.down_columns = true, .stochastic = stochastic});
  };
  const PaddedGroups padded = pad_groups(input.groups, input.grad_output.size(0));
  result.weight =
      add_weight_gradient(engine, input.grad_weight, rounded(input.grad_output, padded.rows, true),
                          rounded(values_of(linear, input), padded.sources, false), padded.ends);
  return result;
}

bool needs_copy(const LinearPolicy& policy) {
  return policy.backward != BackwardMode::kBf16 &&
         (policy.backward != BackwardMode::kDequantized || policy.weights != NumberType::kBf16);
}

// Whether the copy is the quantised weight, decoded.
bool copies_codes(const LinearPolicy& policy) {
  return policy.weights != NumberType::kBf16 &&
         (policy.backward == BackwardMode::kDequantized ||
          (policy.backward == BackwardMode::kNvfp4 && policy.weight_tiles));
}

// A weight's amax is a BF16 number, so rounding restores it from the multiplier to the last bit.
void decode_into(const Linear& linear, const at::Tensor& copy) {
  const LinearPolicy& policy = linear.policy;
  const float range = policy.weights == NumberType::kFp8 ? kE4M3Max : rule_range(policy.rule);
  const at::Tensor amax = linear.multipliers.flatten().mul(range).to(at::kBFloat16).to(at::kFloat);
  copy.flatten(0, -2).copy_(dequantize_weight(policy, unpack_codes(linear), amax));
}

// The layer with the copy that packing would have left it.
Linear with_copy(Linear linear, std::span<const at::Tensor> masters) {
  if (copies_codes(linear.policy)) {
    allocate_backward_weight(linear, Copies::kNeeded);
    const at::Tensor& copy = linear.backward_weight;
    linear.experts == 0 ? decode_into(linear, copy) : for_expert_batches(linear, copy, decode_into);
    return linear;
  }
  const at::Tensor rounded = plain_weight(linear, masters);
  allocate_backward_weight(linear, Copies::kNeeded);
  const auto fill = [](const Linear& some, const at::Tensor& weights) {
    const bool quantised = some.policy.weights != NumberType::kBf16;
    fill_backward_weight(some, weights, {},
                         quantised ? weight_amax(some.engine, some.policy, weights) : at::Tensor());
  };
  linear.experts == 0 ? fill(linear, rounded) : for_expert_batches(linear, rounded, fill);
  return linear;
}

}  // namespace

int64_t backward_copy_width(const LinearPolicy& policy, Copies copies) {
  if (copies == Copies::kNone || copies == Copies::kFromMasters) return 0;
  if (policy.backward == BackwardMode::kFp8) return 1;
  const bool saves_a_cast = policy.weights != NumberType::kBf16 && copies == Copies::kAll;
  return needs_copy(policy) || saves_a_cast ? 2 : 0;
}

bool backward_reads_masters(const LinearPolicy& policy) {
  return policy.weights != NumberType::kBf16 && !copies_codes(policy);
}

void allocate_backward_weight(Linear& linear, Copies copies) {
  if (backward_copy_width(linear.policy, copies) == 0) return;
  const c10::Device device = linear.engine.device;
  if (linear.policy.backward == BackwardMode::kFp8) {
    linear.backward_weight = allocate(linear.stacked({linear.k, linear.n}), at::kByte, device);
    linear.backward_multiplier = allocate(linear.stacked({1}), at::kFloat, device);
  } else {
    linear.backward_weight = allocate(linear.shape(), at::kBFloat16, device);
  }
}

void fill_backward_weight(const Linear& linear, const at::Tensor& rounded, const Codes& codes,
                          const at::Tensor& amax) {
  const at::Tensor& copy = linear.backward_weight;
  if (!copy.defined() || copy.is_same(rounded)) return;
  const Engine& engine = linear.engine;
  const LinearPolicy& policy = linear.policy;
  const bool fp8 = policy.backward == BackwardMode::kFp8;
  if (copies_codes(policy)) {
    copy.flatten(0, -2).copy_(dequantize_weight(policy, codes, amax_by_row(amax, rounded)));
    return;
  }
  const int64_t count = std::max<int64_t>(linear.experts, 1);
  const at::Tensor largest =
      (amax.defined() ? amax : amax_of(engine, rounded.flatten(0, -2), /*per_row=*/count > 1))
          .view({count, -1})
          .amax(1);
  for (int64_t i = 0; i < count; ++i) {
    const auto own = [&](const at::Tensor& all) { return linear.experts > 0 ? all[i] : all; };
    const at::Tensor whole = largest.narrow(0, i, 1);
    if (fp8) {
      cast_fp8(engine, {own(rounded), whole},
               {.transposed = own(copy), .multiplier = own(linear.backward_multiplier)});
    } else {
      own(copy).copy_(
          round_to_nvfp4(engine, own(rounded), {policy.rule, whole, /*down_columns=*/true}));
    }
  }
}

at::Tensor weight_gradient_values(const Linear& linear, const LinearBackwardInput& input) {
  at::Tensor values = values_of(linear, input);
  if (linear.policy.backward == BackwardMode::kDequantized) {
    values = rounded_values(linear, values, input.agreed_amax);
  }
  return input.groups.sources.defined() ? values.index_select(0, input.groups.sources) : values;
}

LinearGradients linear_backward(const Linear& linear, const LinearBackwardInput& input) {
  const at::Tensor& grad = input.grad_output;
  const BackwardMode mode = linear.policy.backward;
  if (grad.size(0) == 0) {
    return {allocate({0, linear.k}, at::kBFloat16, grad.device()),
            add_to(linear.engine, input.grad_weight,
                   allocate_zeros(linear.shape(), at::kFloat, grad.device()))};
  }
  const auto backward = mode == BackwardMode::kFp8     ? fp8_backward
                        : mode == BackwardMode::kNvfp4 ? nvfp4_backward
                                                       : bf16_backward;
  if (input.wants_input && !linear.backward_weight.defined() && needs_copy(linear.policy)) {
    return backward(with_copy(linear, input.masters), input);
  }
  return backward(linear, input);
}

}  // namespace minite
