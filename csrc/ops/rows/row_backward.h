// The row-wise kernels of the backward pass, on dense tensors. See kernels/backward_kernels.h.
#pragma once

#include "ops/runtime/engine.h"
#include "ops/runtime/tensors.h"

namespace minite {

struct NormBackwardInput {
  at::Tensor x{};
  at::Tensor gain{};
  float epsilon = 0;
  at::Tensor grad_values{};
  at::Tensor grad_residual{};  // optional
  at::Tensor grad_gain{};      // FP32, added to
};

at::Tensor norm_backward(const Engine& engine, const NormBackwardInput& input);

// `op` is kSwiGlu or kGeGlu. `amax`, if defined, is raised to that of the result.
at::Tensor swiglu_backward(const Engine& engine, RowOp op, const at::Tensor& gate_up,
                           const at::Tensor& grad_values, const at::Tensor& amax);

struct Fp8Copies {
  at::Tensor plain{};       // bytes [rows, k], optional
  at::Tensor transposed{};  // bytes [k, rows padded to 16], optional
  at::Tensor multiplier{};  // FP32 [1]
};

// See Fp8CastArgs.
struct Fp8Source {
  at::Tensor x{};
  at::Tensor amax{};
  at::Tensor sources{};  // optional
  bool swiglu = false;

  [[nodiscard]] int64_t width() const { return x.size(1) / (swiglu ? 2 : 1); }
};

void cast_fp8(const Engine& engine, const Fp8Source& source, const Fp8Copies& out);
Fp8Copies cast_fp8(const Engine& engine, const Fp8Source& source, bool plain, bool transposed);

}  // namespace minite
