#include "ops/linear/linear.h"

#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/maximum.h>

#include "ops/linear/linear_backward.h"
#include "ops/linear/weight_codes.h"
#include "ops/runtime/profile.h"

namespace minite {
namespace {

NumberFormat format_of(NumberType type) {
  if (type == NumberType::kBf16) return NumberFormat::kBf16;
  return type == NumberType::kFp8 ? NumberFormat::kFp8 : NumberFormat::kNvfp4;
}

// Calls visit(PackArgs) for the layer's weight, or for each of its experts.
template <typename Visit>
void for_each_matrix(const Linear& linear, const Codes& codes, Visit visit) {
  for (int64_t row = 0; row < linear.total_rows(); row += linear.n) {
    visit({.format = linear.format(),
           .n = linear.n,
           .k = linear.k,
           .codes = pointer<uint8_t>(codes.codes) + row * codes.codes.size(1),
           .block_scales = pointer<uint8_t>(codes.block_scales) + row * codes.block_scales.size(1),
           .packed = pointer<uint8_t>(linear.weight) + row / linear.n * linear.weight.stride(0)});
  }
}

Engine engine_for(const std::string& name, const LinearPolicy& policy, bool grouped,
                  c10::Device device) {
  try {
    return select_engine(policy.backend, device, format_of(policy, grouped));
  } catch (const c10::ValueError& error) {
    TORCH_CHECK_VALUE(false, name, ": ", error.what_without_backtrace());
  }
}

at::Tensor vendor_multiply(const Linear& linear, const Prepared& input) {
  if (linear.experts == 0) {
    return linear.bias.defined() ? at::addmm(linear.bias, input.data, linear.weight.t())
                                 : input.data.mm(linear.weight.t());
  }
  const at::Tensor& sources = input.groups.sources;
  return at::_grouped_mm(sources.defined() ? input.data.index_select(0, sources) : input.data,
                         linear.weight.mT(), input.groups.ends());
}

void multiply_experts(const Linear& linear, const Prepared& input, const GemmArgs& args) {
  const Engine& engine = linear.engine;
  const GemmBackend& gemm = engine.kernels->gemm;
  at::Tensor gathered;
  at::Tensor multipliers;
  if (input.groups.sources.defined()) {
    gathered =
        allocate({gemm.operand_bytes(args.format, args.rows, args.k)}, at::kByte, engine.device);
    if (input.multipliers.defined()) multipliers = allocate({args.rows}, at::kFloat, engine.device);
  }
  gemm.grouped_gemm({.gemm = args,
                     .num_experts = static_cast<int32_t>(linear.experts),
                     .weight_stride = linear.weight.stride(0) * linear.weight.element_size(),
                     .offsets = pointer<int32_t>(input.groups.offsets),
                     .sources = pointer<int32_t>(input.groups.sources),
                     .tokens = input.rows,
                     .gathered = {pointer<void>(gathered), pointer<float>(multipliers)}},
                    engine.stream());
}

void pack_matrices(const Linear& linear, std::span<const at::Tensor> parts, const at::Tensor& amax,
                   const at::Tensor& feedback) {
  const LinearPolicy& policy = linear.policy;
  if (policy.weights == NumberType::kBf16) {
    stack_rows(linear.weight, parts);
    fill_backward_weight(linear, linear.weight, {}, {});
    return;
  }
  const at::Tensor rounded =
      policy.backward == BackwardMode::kBf16 && linear.backward_weight.defined()
          ? linear.backward_weight
          : allocate(linear.shape(), at::kBFloat16, linear.engine.device);
  stack_rows(rounded, parts);
  const WeightCodes quantised = quantize_weight(linear.engine, policy, rounded, amax, feedback);
  pack_codes(linear, quantised.codes);
  linear.multipliers.copy_(quantised.multipliers);
  fill_backward_weight(linear, rounded, quantised.codes, quantised.amax);
}

}  // namespace

LinearFormat format_of(const LinearPolicy& policy, bool grouped) {
  return {format_of(policy.weights), format_of(policy.activations), policy.rule, grouped};
}

int64_t Linear::learner_bytes() const {
  return backward_weight.defined() ? static_cast<int64_t>(backward_weight.nbytes()) : 0;
}

std::vector<int64_t> Linear::stacked(std::vector<int64_t> sizes) const {
  if (experts > 0) sizes.insert(sizes.begin(), experts);
  return sizes;
}

Linear Linear::some_experts(int64_t first, int64_t count) const {
  Linear some = *this;
  some.experts = count;
  for (at::Tensor* part :
       {&some.weight, &some.multipliers, &some.backward_weight, &some.backward_multiplier}) {
    if (part->defined()) *part = part->narrow(0, first, count);
  }
  return some;
}

std::string describe_units(const Linear& linear) {
  if (linear.engine.vendor) return linear.engine.device.is_cuda() ? "cuBLAS BF16" : "torch BF16";
  return linear.engine.kernels->gemm.describe(linear.format());
}

Linear make_linear(const std::string& name, const LinearPolicy& policy, LinearShape shape,
                   bool has_bias, Copies copies, c10::Device device) {
  const auto [n, k, experts] = shape;
  const Checker check(name, device);
  check.whole_blocks("the number of input features", k);
  const bool quantised = policy.weights != NumberType::kBf16;
  const bool narrow_backward =
      policy.backward == BackwardMode::kFp8 || policy.backward == BackwardMode::kNvfp4;
  if (quantised && policy.weight_tiles) {
    check.whole_blocks("with weight_block=2d, the number of output features", n);
  }
  if (narrow_backward) check.whole_blocks("with this backward, the number of output features", n);

  if (experts > 0) {
    check.whole_blocks("the number of an expert's output features", n);
    check_router_shape({experts, 1});
    TORCH_CHECK_VALUE(!has_bias, name, ": experts have no bias");
  }

  Linear linear{.policy = policy,
                .engine = engine_for(name, policy, experts > 0, device),
                .n = n,
                .k = k,
                .experts = experts,
                .grouped = experts > 0};
  if (quantised) {
    int64_t bytes = linear.engine.kernels->gemm.weight_bytes(linear.format(), n, k);
    if (experts > 0) bytes = expert_stride(bytes);
    // Zeros, so that the padding of a back end's layout is finite.
    linear.weight = allocate_zeros(linear.stacked({bytes}), at::kByte, device);
    linear.multipliers = allocate(linear.stacked({n}), at::kFloat, device);
  } else {
    linear.weight = allocate(linear.shape(), at::kBFloat16, device);
  }
  if (has_bias) linear.bias = allocate({n}, at::kBFloat16, device);
  if (policy.activations != NumberType::kBf16 && policy.activation_outer == Outer::kStatic) {
    linear.input_amax = allocate_zeros({1}, at::kFloat, device);
  }
  allocate_backward_weight(linear, copies);
  return linear;
}

void stack_rows(const at::Tensor& out, std::span<const at::Tensor> parts) {
  int64_t row = 0;
  for (const at::Tensor& part : parts) {
    out.narrow(0, row, part.size(0)).copy_(part);
    row += part.size(0);
  }
}

void pack_codes(const Linear& linear, const Codes& codes) {
  for_each_matrix(linear, codes, [&](const PackArgs& args) {
    linear.engine.kernels->gemm.pack_weight(args, linear.engine.stream());
  });
}

Codes unpack_codes(const Linear& linear) {
  Codes codes =
      allocate_codes(linear.format().weights, linear.total_rows(), linear.k, linear.engine.device);
  for_each_matrix(linear, codes, [&](const PackArgs& args) {
    linear.engine.kernels->gemm.unpack_weight(args, linear.engine.stream());
  });
  return codes;
}

Codes checked_codes(const Checker& check, const Linear& linear, const Codes& codes) {
  const NumberFormat format = linear.format().weights;
  const int64_t rows = linear.total_rows();
  return {check.input("codes", codes.codes, at::kByte, {rows, code_bytes(format, linear.k)}),
          check.input("block_scales", codes.block_scales, at::kByte,
                      {rows, scale_bytes(format, linear.k)})};
}

void for_expert_batches(const Linear& linear, const at::Tensor& weights,
                        const std::function<void(const Linear&, const at::Tensor&)>& visit) {
  const int64_t elements = linear.engine.device.is_cuda() ? 1 << 26 : 1 << 22;
  const int64_t step = std::max<int64_t>(elements / (linear.n * linear.k), 1);
  for (int64_t first = 0; first < linear.experts; first += step) {
    const int64_t count = std::min(step, linear.experts - first);
    visit(linear.some_experts(first, count), weights.narrow(0, first, count));
  }
}

void pack_linear(const Linear& linear, std::span<const at::Tensor> parts, const at::Tensor& amax,
                 const at::Tensor& feedback) {
  if (linear.experts == 0) return pack_matrices(linear, parts, amax, feedback);
  int64_t first = 0;
  for_expert_batches(linear, parts.front(), [&](const Linear& some, const at::Tensor& weights) {
    pack_matrices(some, {&weights, 1}, amax.defined() ? amax.narrow(0, first, some.experts) : amax,
                  feedback);
    first += some.experts;
  });
}

RowOp parse_row_op(std::string_view name) {
  if (name == "norm") return RowOp::kNorm;
  if (name == "swiglu") return RowOp::kSwiGlu;
  if (name == "geglu") return RowOp::kGeGlu;
  TORCH_CHECK_VALUE(name == "copy", "op must be one of copy, norm, swiglu, geglu, got '", name,
                    "'");
  return RowOp::kCopy;
}

Prepared prepare_rows(const Engine& engine, LinearFormat format, const RowInput& input,
                      const at::Tensor& amax, bool keep_values) {
  const int64_t rows = input.x.size(0);
  const int64_t k = input.x.size(1) / (is_gated(input.op) ? 2 : 1);
  const bool quantised = format.activations != NumberFormat::kBf16;
  const bool copy = input.op == RowOp::kCopy;
  Prepared result{.rows = rows};
  if (copy) result.values = input.x;
  if (!copy && (keep_values || !quantised)) {
    result.values = allocate({rows, k}, at::kBFloat16, engine.device);
  }
  if (input.op == RowOp::kNorm) {
    result.sum =
        input.addend.defined() ? allocate({rows, k}, at::kBFloat16, engine.device) : input.x;
  }
  const GemmBackend& gemm = engine.kernels->gemm;
  result.data = quantised
                    ? allocate({gemm.operand_bytes(format, rows, k)}, at::kByte, engine.device)
                    : result.values;
  if (quantised) result.multipliers = allocate({rows}, at::kFloat, engine.device);
  if (rows == 0 || (copy && !quantised)) return result;

  const ProfileRange range("minite::quantize");
  gemm.prepare({.op = input.op,
                .rows = rows,
                .k = k,
                .x = pointer<Bf16>(input.x),
                .addend = pointer<Bf16>(input.addend),
                .sum = input.addend.defined() ? pointer<Bf16>(result.sum) : nullptr,
                .gain = pointer<Bf16>(input.gain),
                .epsilon = input.epsilon,
                .values = copy ? nullptr : pointer<Bf16>(result.values),
                .format = format,
                .amax = pointer<float>(amax),
                .operand = {quantised ? result.data.data_ptr() : nullptr,
                            pointer<float>(result.multipliers)},
                .amax_stride = amax.defined() && amax.numel() > 1 ? 1 : 0},
               engine.stream());
  return result;
}

at::Tensor own_input_amax(const Linear& linear, const RowInput& input) {
  const bool fixed = linear.input_amax.defined() && !linear.calibrating;
  if (linear.policy.activations == NumberType::kBf16 || fixed) return {};
  return amax_of(linear.engine, prepare_rows(linear.engine, {}, input, {}, true).values,
                 /*per_row=*/linear.policy.activation_outer != Outer::kTensor);
}

Prepared prepare_input(const Linear& linear, const RowInput& input, bool keep_values,
                       const at::Tensor& agreed) {
  const Engine& engine = linear.engine;
  if (agreed.defined()) {
    if (linear.calibrating && agreed.numel() > 0) {
      linear.input_amax.copy_(at::maximum(linear.input_amax, agreed.amax(0)));
    }
    return prepare_rows(engine, linear.format(), input, agreed, keep_values);
  }
  const bool by_batch = linear.policy.activations != NumberType::kBf16 &&
                        linear.policy.activation_outer == Outer::kTensor;
  if (!by_batch && !linear.calibrating) {
    return prepare_rows(engine, linear.format(), input, linear.input_amax, keep_values);
  }
  // The scale needs every row's values first, so quantising takes a pass of its own.
  const Prepared plain = prepare_rows(engine, {}, input, {}, true);
  const at::Tensor amax = amax_of(engine, plain.values, /*per_row=*/false);
  if (linear.calibrating) linear.input_amax.copy_(at::maximum(linear.input_amax, amax));
  Prepared result = prepare_rows(engine, linear.format(), {.x = plain.values},
                                 by_batch ? amax : at::Tensor(), true);
  result.sum = plain.sum;
  return result;
}

at::Tensor multiply(const Linear& linear, const Prepared& input) {
  const ProfileRange range("minite::gemm");
  const int64_t rows = input.groups.sources.defined() ? input.groups.sources.size(0) : input.rows;
  if (linear.engine.vendor && rows > 0) return vendor_multiply(linear, input);
  at::Tensor out = allocate({rows, linear.n}, at::kBFloat16, linear.engine.device);
  if (out.numel() == 0) return out;
  const GemmArgs args{.format = linear.format(),
                      .rows = rows,
                      .n = linear.n,
                      .k = linear.k,
                      .x = {input.data.data_ptr(), pointer<float>(input.multipliers)},
                      .weight = linear.weight.data_ptr(),
                      .weight_multipliers = pointer<float>(linear.multipliers),
                      .bias = pointer<Bf16>(linear.bias),
                      .out = pointer<Bf16>(out)};
  if (linear.experts > 0) {
    multiply_experts(linear, input, args);
  } else {
    linear.engine.kernels->gemm.gemm(args, linear.engine.stream());
  }
  return out;
}

}  // namespace minite
