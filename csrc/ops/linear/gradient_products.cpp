#include "ops/linear/gradient_products.h"

#include <ATen/Version.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/_scaled_grouped_mm.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/searchsorted.h>

#include "ops/runtime/profile.h"

namespace minite {
namespace {

at::Tensor product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends) {
  return ends.defined() ? at::_grouped_mm(a, b, ends) : a.mm(b);
}

at::Tensor as_e4m3(const at::Tensor& bytes) { return bytes.view(at::kFloat8_e4m3fn); }

// The CPU has no FP8 GEMM, and FP32 holds its operands exactly.
at::Tensor decoded(const at::Tensor& bytes, const at::Tensor& multiplier) {
  return as_e4m3(bytes).to(at::kFloat).mul_(multiplier.unsqueeze(-1));
}

at::Tensor repeated(const at::Tensor& multiplier, at::IntArrayRef shape) {
  return multiplier.expand(shape).clone(at::MemoryFormat::Contiguous);
}

at::Tensor torch_fp8_input_gradient(const Fp8Copies& grad, const Fp8Copies& weight,
                                    const at::Tensor& ends) {
  if (grad.plain.is_cpu()) {
    return product(decoded(grad.plain, grad.multiplier),
                   decoded(weight.transposed, weight.multiplier).mT(), ends)
        .to(at::kBFloat16);
  }
  const at::Tensor a = as_e4m3(grad.plain);
  const at::Tensor b = as_e4m3(weight.transposed).mT();
  if (!ends.defined()) {
    return at::_scaled_mm(a, b, grad.multiplier, weight.multiplier, {}, {}, at::kBFloat16,
                          /*use_fast_accum=*/true);
  }
  return at::_scaled_grouped_mm(a, b, repeated(grad.multiplier, {a.size(0)}),
                                repeated(weight.multiplier, {b.size(0), b.size(2)}), ends, {}, {},
                                at::kBFloat16, /*use_fast_accum=*/true);
}

at::Tensor torch_fp8_weight_gradient(const Fp8Copies& grad, const Fp8Copies& values,
                                     const at::Tensor& ends) {
  if (grad.transposed.is_cpu()) {
    return product(decoded(grad.transposed, grad.multiplier),
                   decoded(values.transposed, values.multiplier).t(), ends);
  }
  const at::Tensor a = as_e4m3(grad.transposed);
  const at::Tensor b = as_e4m3(values.transposed).t();
  if (!ends.defined()) {
    return at::_scaled_mm(a, b, grad.multiplier, values.multiplier, {}, {}, at::kFloat,
                          /*use_fast_accum=*/true);
  }
  return at::_scaled_grouped_mm(a, b, repeated(grad.multiplier, {ends.size(0) * a.size(0)}),
                                repeated(values.multiplier, {ends.size(0) * b.size(1)}), ends, {},
                                {}, at::kBFloat16, /*use_fast_accum=*/true);
}

}  // namespace

at::ScalarType multiply_type(c10::Device device) {
  // Without BF16 instructions, torch's BF16 GEMM is several times slower than its FP32 one.
#if defined(__x86_64__)
  // ATEN_CPU_CAPABILITY can lower what torch uses.
  static const bool cpu_has_bf16 =
      __builtin_cpu_supports("avx512bf16") != 0 && at::get_cpu_capability() == "AVX512";
#else
  constexpr bool cpu_has_bf16 = false;
#endif
  return !device.is_cpu() || cpu_has_bf16 ? at::kBFloat16 : at::kFloat;
}

at::Tensor add_to(const Engine& engine, const at::Tensor& total, const at::Tensor& part) {
  if (part.scalar_type() == at::kFloat) return total.defined() ? total.add_(part) : part;
  // torch's kernels for mixed types reach half the memory bandwidth.
  at::Tensor out = total.defined() ? total : allocate(part.sizes(), at::kFloat, engine.device);
  const at::Tensor narrow = dense(part);
  engine.kernels->backward.widen(
      {narrow.numel(), pointer<Bf16>(narrow), pointer<float>(out), total.defined()},
      engine.stream());
  return out;
}

at::Tensor input_gradient(const at::Tensor& grad, const at::Tensor& weight,
                          const at::Tensor& ends) {
  const ProfileRange range("minite::gemm");
  const at::ScalarType type = multiply_type(grad.device());
  return product(grad.to(type), weight.to(type), ends).to(at::kBFloat16);
}

at::Tensor add_weight_gradient(const Engine& engine, const at::Tensor& total,
                               const at::Tensor& grad, const at::Tensor& values,
                               const at::Tensor& ends) {
  const ProfileRange range("minite::gemm");
  const at::ScalarType type = multiply_type(grad.device());
  const at::Tensor a = grad.to(type).t();
  const at::Tensor b = values.to(type);
  if (ends.defined()) {
    const at::Tensor part = at::_grouped_mm(a, b, ends);
    // On Blackwell, torch leaves the result for an expert without rows unwritten.
    if (std::string_view(engine.kernels->name) != "hopper" && a.is_cuda()) {
      part.masked_fill_(ends.diff(1, 0, ends.new_zeros({1})).eq(0).view({-1, 1, 1}), 0);
    }
    return add_to(engine, total, part);
  }
  if (a.is_cuda()) {
    at::Tensor out = total;
    return total.defined() ? at::addmm_out(out, total, a, b, at::kFloat) : at::mm(a, b, at::kFloat);
  }
  return total.defined() && type == at::kFloat ? total.addmm_(a, b)
                                               : add_to(engine, total, a.mm(b));
}

at::Tensor fp8_input_gradient(const Engine& engine, const Fp8Copies& grad, const Fp8Copies& weight,
                              const Groups& groups) {
  const ProfileRange range("minite::gemm");
  const ExpertGradientKernels* own = engine.kernels->expert_gradients;
  if (own == nullptr || !groups.offsets.defined()) {
    return torch_fp8_input_gradient(grad, weight, groups.ends());
  }
  const int64_t rows = grad.plain.size(0);
  const at::IntArrayRef shape = weight.transposed.sizes();
  const at::Tensor row_multipliers = repeated(grad.multiplier, {rows});
  const at::Tensor weight_multipliers = repeated(weight.multiplier, shape.slice(0, 2));
  at::Tensor out = allocate({rows, shape[1]}, at::kBFloat16, engine.device);
  own->input({.gemm = {.format = {NumberFormat::kFp8, NumberFormat::kFp8},
                       .rows = rows,
                       .n = shape[1],
                       .k = shape[2],
                       .x = {grad.plain.data_ptr(), pointer<float>(row_multipliers)},
                       .weight = weight.transposed.data_ptr(),
                       .weight_multipliers = pointer<float>(weight_multipliers),
                       .out = pointer<Bf16>(out)},
              .num_experts = static_cast<int32_t>(shape[0]),
              .weight_stride = shape[1] * shape[2],
              .offsets = pointer<int32_t>(groups.offsets),
              .gathered = {}},
             engine.stream());
  return out;
}

at::Tensor add_fp8_weight_gradient(const Engine& engine, const at::Tensor& total,
                                   const Fp8Copies& grad, const Fp8Copies& values,
                                   const at::Tensor& ends) {
  const ProfileRange range("minite::gemm");
  const ExpertGradientKernels* own = engine.kernels->expert_gradients;
  const int64_t n = grad.transposed.size(0);
  const int64_t k = values.transposed.size(0);
  // For one weight, torch's GEMM is as fast if nothing is added, and faster if the weight is small.
  constexpr int64_t kFillsTheCard = 1 << 23;
  if (own == nullptr || !(ends.defined() || (total.defined() && n * k >= kFillsTheCard))) {
    return add_to(engine, total, torch_fp8_weight_gradient(grad, values, ends));
  }
  const int64_t experts = ends.defined() ? ends.size(0) : 1;
  at::Tensor out = total.defined() ? total : allocate({experts, n, k}, at::kFloat, engine.device);
  own->weight({.num_experts = static_cast<int32_t>(experts),
               .n = n,
               .k = k,
               .columns = grad.transposed.size(1),
               .ends = pointer<int32_t>(ends),
               .grad = pointer<uint8_t>(grad.transposed),
               .values = pointer<uint8_t>(values.transposed),
               .grad_multiplier = pointer<float>(grad.multiplier),
               .values_multiplier = pointer<float>(values.multiplier),
               .out = pointer<float>(out),
               .add = total.defined()},
              engine.stream());
  return out;
}

PaddedGroups pad_groups(const Groups& groups, int64_t rows) {
  if (!groups.offsets.defined()) return {};
  constexpr int64_t kTile = kExpertColumnTile;
  const at::Tensor counts = groups.offsets.diff();
  const int64_t num_experts = counts.size(0);
  const at::Tensor lengths = counts.clamp_min(1).add_(kTile - 1).bitwise_and_(-kTile);
  PaddedGroups padded{.ends = lengths.cumsum(0, at::kInt)};
  // An upper bound, so that the host needs no count.
  const at::Tensor places = at::arange((rows / kTile + num_experts) * kTile, counts.options());
  const at::Tensor expert =
      at::searchsorted(padded.ends, places, /*out_int32=*/true, /*right=*/true)
          .clamp_max_(num_experts - 1);
  const at::Tensor within = places.sub(padded.ends.sub(lengths).index_select(0, expert));
  const at::Tensor padding = within.ge(counts.index_select(0, expert));
  padded.rows = within.add(groups.offsets.index_select(0, expert)).masked_fill_(padding, -1);
  padded.sources =
      groups.sources.defined()
          ? groups.sources.index_select(0, padded.rows.clamp_min(0)).masked_fill_(padding, -1)
          : padded.rows;
  return padded;
}

}  // namespace minite
