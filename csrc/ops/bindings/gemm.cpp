// Each GEMM kernel as a checked operator, for conformance tests and benchmarks.
// `format` holds recipe fields: weights, activations, rule and backend. With the key "grouped", it
// means the layout for experts.
#include <torch/library.h>

#include "ops/bindings/common.h"
#include "ops/linear/linear.h"

namespace minite {
namespace {

// A layer without its tensors.
Linear bare_linear(const TextFields& format, c10::Device device, int64_t n = 0, int64_t k = 0) {
  TextFields fields = format.copy();
  const bool grouped = fields.erase("grouped") > 0;
  const LinearPolicy policy = read_recipe({fields}).policy_for("");
  return {.policy = policy,
          .engine = select_engine(policy.backend, device, format_of(policy, grouped)),
          .n = n,
          .k = k,
          .grouped = grouped};
}

int64_t weight_bytes(const Linear& linear) {
  TORCH_CHECK_VALUE(linear.policy.weights != NumberType::kBf16, "bf16 weights are not packed");
  TORCH_CHECK_VALUE(linear.n > 0, "a packed weight needs at least one row, got ", linear.n);
  Checker("a packed weight", linear.engine.device).whole_blocks("k", linear.k);
  return linear.engine.kernels->gemm.weight_bytes(linear.format(), linear.n, linear.k);
}

std::tuple<std::string, std::string> describe_op(const TextFields& format, c10::Device device) {
  const Linear linear = bare_linear(format, device);
  const c10::DeviceGuard guard(device);
  return {linear.engine.name(), describe_units(linear)};
}

at::Tensor pack_weight_op(const at::Tensor& codes, const at::Tensor& block_scales,
                          const TextFields& format) {
  const OpScope scope(codes.device());
  const Checker check("pack_weight", codes.device());
  check.form("codes", codes, at::kByte, {kAnySize, kAnySize});
  Linear linear = bare_linear(format, codes.device(), codes.size(0));
  linear.k = codes.size(1) * (linear.policy.weights == NumberType::kFp8 ? 1 : 2);
  linear.weight = allocate_zeros({weight_bytes(linear)}, at::kByte, codes.device());
  pack_codes(linear, checked_codes(check, linear, {codes, block_scales}));
  return linear.weight;
}

std::tuple<at::Tensor, at::Tensor> unpack_weight_op(const at::Tensor& weight, int64_t n, int64_t k,
                                                    const TextFields& format) {
  const OpScope scope(weight.device());
  Linear linear = bare_linear(format, weight.device(), n, k);
  linear.weight = Checker("unpack_weight", weight.device())
                      .input("weight", weight, at::kByte, {weight_bytes(linear)});
  const Codes codes = unpack_codes(linear);
  return {codes.codes, codes.block_scales};
}

std::tuple<at::Tensor, OptionalTensor, OptionalTensor, OptionalTensor> prepare_op(
    const at::Tensor& x, const TextFields& format, std::string_view op,
    const OptionalTensor& addend, const OptionalTensor& gain, double epsilon,
    const OptionalTensor& amax, bool keep_values) {
  const OpScope scope(x.device());
  const Checker check("prepare", x.device());
  TORCH_CHECK_VALUE(op == "norm" ? gain.has_value() : !gain && !addend,
                    "prepare: op='norm' needs a gain, and no other op takes a gain or an addend");
  RowInput input{.op = parse_row_op(op),
                 .x = check.input("x", x, at::kBFloat16, {kAnySize, kAnySize})};
  int64_t k = x.size(1);
  if (is_gated(input.op)) {
    k /= 2;
    check.form("x", x, at::kBFloat16, {kAnySize, 2 * k});
  } else if (op == "norm") {
    input = {RowOp::kNorm, input.x, check.optional("addend", addend, at::kBFloat16, x.sizes()),
             check.optional("gain", gain, at::kBFloat16, {k}), static_cast<float>(epsilon)};
  }
  check.whole_blocks("k", k);
  const Linear linear = bare_linear(format, x.device());
  const Prepared result = prepare_rows(linear.engine, linear.format(), input,
                                       check.optional("amax", amax, at::kFloat, {1}), keep_values);
  return {result.data, if_defined(result.multipliers), if_defined(result.values),
          if_defined(result.sum)};
}

Prepared checked_operand(const Checker& check, const Linear& linear, const at::Tensor& data,
                         const OptionalTensor& multipliers) {
  const bool plain = linear.policy.activations == NumberType::kBf16;
  TORCH_CHECK_VALUE(plain != multipliers.has_value(),
                    "a quantised operand needs multipliers, and a BF16 one takes None");
  Prepared input{.multipliers = check.optional("multipliers", multipliers, at::kFloat, {kAnySize})};
  if (plain) input.data = check.input("data", data, at::kBFloat16, {kAnySize, linear.k});
  input.rows = (plain ? data : input.multipliers).size(0);
  if (!plain) {
    const int64_t bytes =
        linear.engine.kernels->gemm.operand_bytes(linear.format(), input.rows, linear.k);
    input.data = check.input("data", data, at::kByte, {bytes});
  }
  return input;
}

at::Tensor gemm_op(const at::Tensor& data, const OptionalTensor& multipliers,
                   const at::Tensor& weight, const OptionalTensor& weight_multipliers, int64_t k,
                   const TextFields& format, const OptionalTensor& bias) {
  const OpScope scope(data.device());
  const Checker check("gemm", data.device());
  check.whole_blocks("k", k);
  Linear linear = bare_linear(format, data.device(), 0, k);
  const bool plain_weight = linear.policy.weights == NumberType::kBf16;
  TORCH_CHECK_VALUE(plain_weight != weight_multipliers.has_value(),
                    "a quantised weight needs multipliers, and a BF16 one takes None");

  linear.multipliers =
      check.optional("weight_multipliers", weight_multipliers, at::kFloat, {kAnySize});
  if (plain_weight) linear.weight = check.input("weight", weight, at::kBFloat16, {kAnySize, k});
  linear.n = (plain_weight ? weight : linear.multipliers).size(0);
  if (!plain_weight)
    linear.weight = check.input("weight", weight, at::kByte, {weight_bytes(linear)});
  linear.bias = check.optional("bias", bias, at::kBFloat16, {linear.n});

  return multiply(linear, checked_operand(check, linear, data, multipliers));
}

// The caller vouches for the offsets and sources, so that nothing waits for the device.
at::Tensor grouped_gemm_op(const at::Tensor& data, const OptionalTensor& multipliers,
                           const at::Tensor& weight, const OptionalTensor& weight_multipliers,
                           int64_t k, const TextFields& format, const at::Tensor& offsets,
                           const OptionalTensor& sources) {
  const OpScope scope(data.device());
  const Checker check("grouped_gemm", data.device());
  check.whole_blocks("k", k);
  Linear linear = bare_linear(format, data.device(), 0, k);
  linear.experts = offsets.numel() - 1;
  check_router_shape({linear.experts, 1});
  TORCH_CHECK_VALUE(linear.grouped, "grouped_gemm: the format needs the key 'grouped'");
  if (linear.policy.weights == NumberType::kBf16) {
    linear.weight = check.input("weight", weight, at::kBFloat16, {linear.experts, kAnySize, k});
    linear.n = weight.size(1);
  } else {
    TORCH_CHECK_VALUE(weight_multipliers, "a quantised weight needs multipliers");
    linear.multipliers = check.optional("weight_multipliers", weight_multipliers, at::kFloat,
                                        {linear.experts, kAnySize});
    linear.n = linear.multipliers.size(1);
    linear.weight = check.input("weight", weight, at::kByte,
                                {linear.experts, expert_stride(weight_bytes(linear))});
  }
  check.whole_blocks("n", linear.n);
  Prepared input = checked_operand(check, linear, data, multipliers);
  input.groups = {check.input("offsets", offsets, at::kInt, {kAnySize}),
                  check.optional("sources", sources, at::kInt, {kAnySize})};
  return multiply(linear, input);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(minite, library) {
  library.def("describe(Dict(str, str) format, Device device) -> (str backend, str units)",
              &describe_op);
  library.def("pack_weight(Tensor codes, Tensor block_scales, Dict(str, str) format) -> Tensor",
              &pack_weight_op);
  library.def(
      "unpack_weight(Tensor weight, int n, int k, Dict(str, str) format) -> "
      "(Tensor codes, Tensor block_scales)",
      &unpack_weight_op);
  library.def(
      "prepare(Tensor x, Dict(str, str) format, str op='copy', Tensor? addend=None, "
      "Tensor? gain=None, float epsilon=0., Tensor? amax=None, bool keep_values=False) -> "
      "(Tensor data, Tensor? multipliers, Tensor? values, Tensor? sum)",
      &prepare_op);
  library.def(
      "gemm(Tensor data, Tensor? multipliers, Tensor weight, Tensor? weight_multipliers, int k, "
      "Dict(str, str) format, Tensor? bias=None) -> Tensor",
      &gemm_op);
  library.def(
      "grouped_gemm(Tensor data, Tensor? multipliers, Tensor weight, Tensor? weight_multipliers, "
      "int k, Dict(str, str) format, Tensor offsets, Tensor? sources=None) -> Tensor",
      &grouped_gemm_op);
}

}  // namespace minite
