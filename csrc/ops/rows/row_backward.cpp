#include "ops/rows/row_backward.h"

#include "ops/runtime/profile.h"

namespace minite {

at::Tensor norm_backward(const Engine& engine, const NormBackwardInput& input) {
  at::Tensor grad_x = allocate(input.x.sizes(), at::kBFloat16, engine.device);
  if (grad_x.numel() == 0) return grad_x;
  engine.kernels->backward.norm({.rows = input.x.size(0),
                                 .k = input.x.size(1),
                                 .x = pointer<Bf16>(input.x),
                                 .gain = pointer<Bf16>(input.gain),
                                 .epsilon = input.epsilon,
                                 .grad_values = pointer<Bf16>(input.grad_values),
                                 .grad_residual = pointer<Bf16>(input.grad_residual),
                                 .grad_x = pointer<Bf16>(grad_x),
                                 .grad_gain = pointer<float>(input.grad_gain)},
                                engine.stream());
  return grad_x;
}

at::Tensor swiglu_backward(const Engine& engine, RowOp op, const at::Tensor& gate_up,
                           const at::Tensor& grad_values, const at::Tensor& amax) {
  at::Tensor grad = allocate(gate_up.sizes(), at::kBFloat16, engine.device);
  if (grad.numel() == 0) return grad;
  engine.kernels->backward.swiglu({.rows = grad_values.size(0),
                                   .k = grad_values.size(1),
                                   .gate_up = pointer<Bf16>(gate_up),
                                   .grad_values = pointer<Bf16>(grad_values),
                                   .grad_gate_up = pointer<Bf16>(grad),
                                   .amax = pointer<float>(amax),
                                   .gelu = op == RowOp::kGeGlu},
                                  engine.stream());
  return grad;
}

void cast_fp8(const Engine& engine, const Fp8Source& source, const Fp8Copies& out) {
  const ProfileRange range("minite::quantize");
  engine.kernels->backward.cast_fp8(
      {.rows = source.x.size(0),
       .k = source.width(),
       .x = pointer<Bf16>(source.x),
       .amax = pointer<float>(source.amax),
       .plain = pointer<uint8_t>(out.plain),
       .transposed = pointer<uint8_t>(out.transposed),
       .padded_rows = out.transposed.defined() ? out.transposed.size(1) : 0,
       .multiplier = pointer<float>(out.multiplier),
       .sources = pointer<int32_t>(source.sources),
       .swiglu = source.swiglu},
      engine.stream());
}

Fp8Copies cast_fp8(const Engine& engine, const Fp8Source& source, bool plain, bool transposed) {
  const int64_t rows = source.x.size(0);
  const int64_t padded_rows = source.sources.defined()
                                  ? source.sources.size(0)
                                  : (rows + kBlockSize - 1) / kBlockSize * kBlockSize;
  Fp8Copies out{.multiplier = allocate({1}, at::kFloat, engine.device)};
  if (plain) out.plain = allocate({rows, source.width()}, at::kByte, engine.device);
  if (transposed)
    out.transposed = allocate({source.width(), padded_rows}, at::kByte, engine.device);
  cast_fp8(engine, source, out);
  return out;
}

}  // namespace minite
