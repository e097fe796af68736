// Recipes, back ends and the NVFP4 format as torch operators.
#include <torch/library.h>

#include "kernels/cpu/isa.h"
#include "ops/bindings/common.h"
#include "ops/linear/gradient_rounding.h"
#include "ops/linear/linear_backward.h"
#include "ops/linear/low_rank.h"
#include "ops/linear/weight_codes.h"

namespace minite {
namespace {

at::Tensor float_matrix(const Checker& check, const at::Tensor& x) {
  const at::ScalarType type = x.scalar_type() == at::kBFloat16 ? at::kBFloat16 : at::kFloat;
  at::Tensor matrix = check.input("x", x, type, {kAnySize, kAnySize});
  check.whole_blocks("the last dimension of x", x.size(1));
  return matrix;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> quantize_op(
    const at::Tensor& x, std::string_view outer, std::string_view block, std::string_view rule,
    const OptionalTensor& given_amax, std::string_view backend) {
  const Engine engine = select_engine(backend, x.device());
  const OpScope scope(x.device());
  const Checker check("quantize", x.device());
  const at::Tensor matrix = float_matrix(check, x);
  const bool per_row = parse_weight_outer("outer", outer) == Outer::kRow;
  const bool tiles = parse_tiles("block", block);
  TORCH_CHECK_VALUE(!(tiles && per_row), "quantize: block='2d' needs outer='tensor', got 'row'");
  if (tiles && x.size(0) > 0) check.whole_blocks("with block='2d', the number of rows", x.size(0));
  const at::Tensor amax =
      given_amax ? check.input("amax", *given_amax, at::kFloat, {per_row ? x.size(0) : 1}).clone()
                 : amax_of(engine, matrix, per_row);
  const Codes codes = quantize(engine, matrix, amax, parse_rule("rule", rule), tiles);
  return {codes.codes, codes.block_scales, amax};
}

OptionalTensor shared_amax_op(const std::vector<at::Tensor>& pieces, const TextFields& policy) {
  TORCH_CHECK_VALUE(!pieces.empty(), "shared_amax needs at least one piece of a weight");
  const OpScope scope(pieces.front().device());
  return if_defined(shared_amax(read_policy(policy), pieces));
}

// The policy's back end may be another machine's. All of them give the same codes.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> quantize_weight_op(
    const at::Tensor& weight, const TextFields& fields, const OptionalTensor& amax,
    const OptionalTensor& feedback, std::string_view backend) {
  const Engine engine = select_engine(backend, weight.device());
  const OpScope scope(weight.device());
  const Checker check("quantize_weight", weight.device());
  const LinearPolicy policy = read_policy(fields);
  std::vector<int64_t> shape(weight.dim() == 3 ? 3 : 2, kAnySize);
  const at::Tensor rows = check.input("weight", weight, at::kBFloat16, shape);
  const int64_t k = rows.size(-1);
  check.whole_blocks("the number of input features", k);
  if (policy.weight_tiles && rows.size(-2) > 0) {
    check.whole_blocks("with weight_block=2d, the number of output features", rows.size(-2));
  }
  const WeightCodes result =
      quantize_weight(engine, policy, rows, check.optional("amax", amax, at::kFloat, {1}),
                      feedback.value_or(at::Tensor()));
  const auto by_row = [&](const at::Tensor& bytes) {
    shape = rows.sizes().vec();
    shape.back() = bytes.size(1);
    return bytes.view(shape);
  };
  return {by_row(result.codes.codes), by_row(result.codes.block_scales), result.multipliers,
          result.amax.clone()};
}

at::Tensor merge_adapter_op(const at::Tensor& base, const at::Tensor& a, const at::Tensor& b,
                            double scale) {
  const OpScope scope(base.device());
  const Checker check("merge_adapter", base.device());
  TORCH_CHECK_VALUE((base.dim() == 2 || base.dim() == 3) && base.numel() > 0,
                    "merge_adapter: base must be [n, k] or [experts, n, k], got ", base.sizes());
  std::vector<int64_t> shape = base.sizes().vec();
  shape.back() = kAnySize;
  check.form("B", b, at::kFloat, shape);
  shape.end()[-2] = b.size(-1);
  shape.back() = base.size(-1);
  check.form("A", a, at::kFloat, shape);
  TORCH_CHECK_VALUE(b.size(-1) > 0 && b.size(-1) <= kMaxAdapterRank,
                    "merge_adapter: the rank must be from 1 to 256, got ", b.size(-1));
  at::Tensor out = allocate(base.sizes(), at::kBFloat16, base.device());
  merge_adapter(out, base, {a, b, static_cast<float>(scale)});
  return out;
}

at::Tensor dequantize_op(const at::Tensor& codes, const at::Tensor& block_scales,
                         const at::Tensor& amax, std::string_view rule) {
  const OpScope scope(codes.device());
  const Checker check("dequantize", codes.device());
  const at::Tensor scales =
      check.input("block_scales", block_scales, at::kByte, {kAnySize, kAnySize});
  const int64_t rows = scales.size(0);
  return dequantize(
      {check.input("codes", codes, at::kByte, {rows, scales.size(1) * kBlockSize / 2}), scales},
      check.input("amax", amax, at::kFloat, {amax.numel() == 1 ? 1 : rows}),
      parse_rule("rule", rule));
}

at::Tensor round_stochastically_op(const at::Tensor& x) {
  const Engine engine = select_engine("auto", x.device());
  const OpScope scope(x.device());
  const Checker check("round_stochastically", x.device());
  check.form("x", x, at::kBFloat16, {kAnySize, kAnySize});
  return round_to_nvfp4(engine, float_matrix(check, x), {.stochastic = true});
}

std::vector<std::string> backends_op(c10::Device device) {
  std::vector<std::string> names;
  for (const Backend* backend : backends_for(device)) names.emplace_back(backend->name);
  return names;
}

std::vector<std::string> instruction_sets_op() {
  std::vector<std::string> names;
  for (const cpu::Isa& isa : cpu::instruction_sets()) {
    if (isa.supported) names.emplace_back(isa.name);
  }
  return names;
}

bool backward_reads_masters_op(const TextFields& policy) {
  return backward_reads_masters(read_policy(policy));
}

std::string gap_reason_op(const std::vector<TextFields>& recipe) {
  return read_recipe(recipe).gap_reason();
}

TextFields policy_op(const std::vector<TextFields>& recipe, const std::string& layer_name) {
  return to_text_fields(fields_of(read_recipe(recipe).policy_for(layer_name)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(minite, library) {
  library.def(
      "quantize(Tensor x, str outer='row', str block='1d', str rule='max', Tensor? amax=None, "
      "str backend='auto') -> (Tensor codes, Tensor block_scales, Tensor amax)",
      &quantize_op);
  library.def("shared_amax(Tensor[] pieces, Dict(str, str) policy) -> Tensor?", &shared_amax_op);
  library.def(
      "quantize_weight(Tensor weight, Dict(str, str) policy, Tensor? amax=None, Tensor? "
      "feedback=None, str backend='auto') -> "
      "(Tensor codes, Tensor block_scales, Tensor multipliers, Tensor amax)",
      &quantize_weight_op);
  library.def("merge_adapter(Tensor base, Tensor a, Tensor b, float scale) -> Tensor",
              &merge_adapter_op);
  library.def("dequantize(Tensor codes, Tensor block_scales, Tensor amax, str rule) -> Tensor",
              &dequantize_op);
  library.def("rule_range(str rule) -> float", [](const std::string& rule) {
    return static_cast<double>(rule_range(parse_rule("rule", rule)));
  });
  library.def("round_stochastically(Tensor x) -> Tensor", &round_stochastically_op);
  library.def("backends(Device device) -> str[]", &backends_op);
  library.def("instruction_sets() -> str[]", &instruction_sets_op);
  library.def("gap_reason(Dict(str, str)[] recipe) -> str", &gap_reason_op);
  library.def("policy(Dict(str, str)[] recipe, str layer_name) -> Dict(str, str)", &policy_op);
  library.def("backward_reads_masters(Dict(str, str) policy) -> bool", &backward_reads_masters_op);
  library.def("name_matches(str pattern, str name) -> bool", &name_matches);
}

}  // namespace minite
