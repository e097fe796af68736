#include "ops/linear/low_rank.h"

#include "ops/linear/gradient_products.h"

namespace minite {
namespace {

// Rounds each line along `dim` to at most 256 steps of a power of two. The terms of one element of
// B * A are then whole multiples of one step, and 256 of them sum to at most 2^24 steps. So FP32
// adds them exactly in any order, and TF32 or BF16 would hold the operands too.
at::Tensor on_grid(const at::Tensor& factor, int64_t dim) {
  constexpr int32_t kExponentBits = 0x7F800000;
  constexpr float kLeast = 0x1p-50F;  // keeps products clear of subnormals, which some GEMMs flush
  const at::Tensor largest = factor.abs().amax(dim, /*keepdim=*/true).clamp_min_(kLeast);
  const at::Tensor step =
      largest.view(at::kInt).bitwise_and(kExponentBits).view(at::kFloat).mul_(0x1p-7F);
  return factor.div(step).round_().mul_(step);
}

// All adapters of a fused layer as one, with B block-diagonal and scaled. Zeros pad the rank, as
// torch's grouped GEMM needs rows of a multiple of 16 bytes.
Adapter joined(const Linear& linear, std::span<const Adapter> adapters, at::ScalarType type) {
  constexpr int64_t kRankStep = 8;
  const int64_t rank = adapters.front().a.size(-2);
  const int64_t width = (std::ssize(adapters) * rank + kRankStep - 1) / kRankStep * kRankStep;
  Adapter all{allocate_zeros(linear.stacked({width, linear.k}), type, linear.engine.device),
              allocate_zeros(linear.stacked({linear.n, width}), type, linear.engine.device)};
  int64_t row = 0;
  int64_t column = 0;
  for (const auto& [a, b, scale] : adapters) {
    all.a.narrow(-2, column, rank).copy_(a);
    all.b.narrow(-2, row, b.size(-2)).narrow(-1, column, rank).copy_(b.mul(scale));
    row += b.size(-2);
    column += rank;
  }
  return all;
}

// Otherwise it multiplies by something that packing made, of which the adapters are a part.
bool backward_reads_base(const Linear& linear) {
  return linear.policy.backward == BackwardMode::kBf16 &&
         linear.policy.weights != NumberType::kBf16 && !linear.backward_weight.defined();
}

}  // namespace

void merge_adapter(const at::Tensor& out, const at::Tensor& base, const Adapter& adapter) {
  const at::Tensor a = on_grid(adapter.a.to(at::kFloat), -2);
  const at::Tensor b = on_grid(adapter.b.to(at::kFloat).mul(adapter.scale), -1);
  // Some rows or experts at a time, which keeps the FP32 products small.
  const int64_t elements = out.is_cuda() ? 1 << 25 : 1 << 18;
  const int64_t step = std::max<int64_t>(elements / out[0].numel(), 1);
  for (int64_t first = 0; first < out.size(0); first += step) {
    const auto some = [&](const at::Tensor& all) { return all.slice(0, first, first + step); };
    const at::Tensor change = some(b).matmul(a.dim() == 3 ? some(a) : a);
    some(out).copy_(change.add_(some(base).to(at::kBFloat16)));
  }
}

AdapterGradients adapter_backward(const Linear& linear, LinearBackwardInput input,
                                  std::span<const Adapter> adapters) {
  input.wants_weight = false;
  AdapterGradients result{linear_backward(linear, input).input, {}};

  const at::ScalarType type = multiply_type(linear.engine.device);
  const at::Tensor ends = input.groups.ends();
  const Adapter all = joined(linear, adapters, type);
  const at::Tensor grad = input.grad_output.to(type);
  const at::Tensor values = weight_gradient_values(linear, input).to(type);
  const at::Tensor grad_inner = input_gradient(grad, all.b, ends);
  if (backward_reads_base(linear)) result.input.add_(input_gradient(grad_inner, all.a, ends));
  const at::Tensor inner = input_gradient(values, all.a.mT(), ends);
  const at::Tensor grad_a = add_weight_gradient(linear.engine, {}, grad_inner, values, ends);
  const at::Tensor grad_b = add_weight_gradient(linear.engine, {}, grad, inner, ends);

  int64_t row = 0;
  int64_t column = 0;
  for (const auto& [a, b, scale] : adapters) {
    const int64_t rank = a.size(-2);
    result.factors.push_back(grad_a.narrow(-2, column, rank));
    result.factors.push_back(
        grad_b.narrow(-2, row, b.size(-2)).narrow(-1, column, rank).mul(scale));
    row += b.size(-2);
    column += rank;
  }
  return result;
}

}  // namespace minite
