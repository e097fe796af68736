#include "ops/linear/weight_codes.h"

#include <ATen/ops/stack.h>

#include "ops/runtime/tensors.h"

namespace minite {
namespace {

bool has_one_scale(const LinearPolicy& policy, const at::Tensor& weight) {
  return policy.weight_outer != Outer::kRow && weight.dim() == 2;
}

at::IntArrayRef row_shape(const at::Tensor& weight) {
  return weight.sizes().slice(0, weight.dim() - 1);
}

// A product, as torch divides by a number with other bits on a GPU than on the CPU.
at::Tensor fp8_multipliers(const at::Tensor& amax) { return amax.mul(1.0F / kE4M3Max); }

at::Tensor checked_table(const at::Tensor& lines, const at::Tensor& weight) {
  at::Tensor table = Checker("rounding", weight.device())
                         .input("a table", lines, at::kBFloat16, {weight.size(-1), kAnySize});
  const int64_t sums = table.size(1) - kBlockSize;
  TORCH_CHECK_VALUE(
      sums >= 0 && sums / 2 <= kMaxFeedbackRank && sums % (2L * kFeedbackRankStep) == 0,
      "rounding: a table has 16 columns and twice a rank of 0, 64, 128, 192 or 256, got ",
      table.size(1), " columns");
  return table;
}

}  // namespace

at::Tensor weight_amax(const Engine& engine, const LinearPolicy& policy, const at::Tensor& weight) {
  if (has_one_scale(policy, weight)) return amax_of(engine, weight, /*per_row=*/false);
  const at::Tensor by_row =
      amax_of(engine, weight.flatten(0, -2), /*per_row=*/true).view(row_shape(weight));
  return policy.weight_outer == Outer::kRow ? by_row : by_row.amax(1, /*keepdim=*/true);
}

at::Tensor shared_amax(const LinearPolicy& policy, std::span<const at::Tensor> pieces) {
  if (!has_one_scale(policy, pieces.front())) return {};
  std::vector<at::Tensor> ends;
  for (const at::Tensor& piece : pieces) {
    if (piece.numel() == 0) continue;
    const auto [least, most] = piece.aminmax();
    ends.insert(ends.end(), {least, most});
  }
  if (ends.empty()) return allocate_zeros({1}, at::kFloat, pieces.front().device());
  // Rounding keeps the order of magnitudes, so it may come last. abs() clears a NaN's sign too.
  return at::stack(ends).abs_().amax(0, /*keepdim=*/true).to(at::kBFloat16).to(at::kFloat).abs_();
}

WeightCodes quantize_weight(const Engine& engine, const LinearPolicy& policy,
                            const at::Tensor& weight, const at::Tensor& agreed,
                            const at::Tensor& feedback) {
  const at::Tensor amax = agreed.defined() ? agreed : weight_amax(engine, policy, weight);
  if (policy.weights == NumberType::kFp8) {
    return {
        quantize_fp8(engine, weight.flatten(0, -2), amax.expand(row_shape(weight)).contiguous()),
        amax, fp8_multipliers(amax)};
  }
  const bool feeds_back = feedback.defined() && !policy.weight_tiles;
  return {
      quantize(engine, weight.flatten(0, -2), amax_by_row(amax, weight), policy.rule,
               policy.weight_tiles, feeds_back ? checked_table(feedback, weight) : at::Tensor()),
      amax, amax.mul(outer_multiplier(policy.rule, 1.0F))};
}

at::Tensor dequantize_weight(const LinearPolicy& policy, const Codes& codes,
                             const at::Tensor& amax) {
  if (policy.weights == NumberType::kNvfp4) return dequantize(codes, amax, policy.rule);
  return codes.codes.view(at::kFloat8_e4m3fn)
      .to(at::kFloat)
      .mul_(fp8_multipliers(amax).unsqueeze(1));
}

at::Tensor amax_by_row(const at::Tensor& amax, const at::Tensor& weight) {
  return amax.numel() == 1 ? amax.view({1}) : amax.expand(row_shape(weight)).flatten();
}

}  // namespace minite
