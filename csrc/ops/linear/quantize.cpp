#include "ops/linear/quantize.h"

#include <ATen/ops/stack.h>

#include "ops/runtime/tensors.h"

namespace minite {
namespace {

Matrix matrix_of(const at::Tensor& x) {
  const bool wide = x.scalar_type() == at::kFloat;
  return {x.size(0), x.size(1), wide ? nullptr : pointer<Bf16>(x),
          wide ? pointer<float>(x) : nullptr};
}

FeedbackTable table_of(const at::Tensor& lines) {
  if (!lines.defined()) return {};
  return {pointer<Bf16>(lines), static_cast<int>(lines.size(1) - kBlockSize) / 2};
}

// FP32 [rows, k / 16, 16]. Moved into an E4M3 byte, a code's bits mean its value times 2^-6.
at::Tensor decode_codes(const at::Tensor& codes) {
  const at::Tensor nibbles = at::stack({codes.bitwise_and(15), codes.bitwise_right_shift(4)}, -1);
  const at::Tensor bytes = nibbles.bitwise_and(7).mul_(4).add_(nibbles.bitwise_and(8), 16);
  return bytes.view(at::kFloat8_e4m3fn)
      .to(at::kFloat)
      .mul_(64)
      .view({codes.size(0), codes.size(1) * 2 / kBlockSize, kBlockSize});
}

at::Tensor decode_block_scales(const at::Tensor& block_scales) {
  return block_scales.view(at::kFloat8_e4m3fn).to(at::kFloat).unsqueeze(2);
}

}  // namespace

Codes allocate_codes(NumberFormat format, int64_t rows, int64_t k, c10::Device device) {
  return {allocate({rows, code_bytes(format, k)}, at::kByte, device),
          allocate({rows, scale_bytes(format, k)}, at::kByte, device)};
}

at::Tensor amax_of(const Engine& engine, const at::Tensor& x, bool per_row) {
  at::Tensor amax = allocate({per_row ? x.size(0) : 1}, at::kFloat, engine.device);
  if (x.numel() == 0) return amax.zero_();
  engine.kernels->format.amax(matrix_of(x), per_row, pointer<float>(amax), engine.stream());
  return amax;
}

Codes quantize(const Engine& engine, const at::Tensor& x, const at::Tensor& amax, Rule rule,
               bool tiles, const at::Tensor& feedback) {
  Codes result = allocate_codes(NumberFormat::kNvfp4, x.size(0), x.size(1), engine.device);
  if (x.numel() == 0) return result;
  engine.kernels->format.quantize({.x = matrix_of(x),
                                   .rule = rule,
                                   .tiles = tiles,
                                   .amax_per_row = amax.numel() > 1,
                                   .amax = pointer<float>(amax),
                                   .codes = pointer<uint8_t>(result.codes),
                                   .block_scales = pointer<uint8_t>(result.block_scales),
                                   .feedback = table_of(feedback)},
                                  engine.stream());
  return result;
}

Codes quantize_fp8(const Engine& engine, const at::Tensor& x, const at::Tensor& amax) {
  Codes result = allocate_codes(NumberFormat::kFp8, x.size(0), x.size(1), engine.device);
  if (x.numel() == 0) return result;
  engine.kernels->format.quantize_fp8(matrix_of(x), pointer<float>(amax),
                                      pointer<uint8_t>(result.codes), engine.stream());
  return result;
}

at::Tensor dequantize(const Codes& codes, const at::Tensor& amax, Rule rule) {
  const at::Tensor scales = decode_block_scales(codes.block_scales)
                                .mul_(amax.view({amax.numel(), 1, 1}))
                                .mul_(1.0F / rule_range(rule));
  return decode_codes(codes.codes).mul_(scales).flatten(1);
}

}  // namespace minite
