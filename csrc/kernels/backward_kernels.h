// The row-wise steps of the backward pass. They are free of the zero-gap rules, compute in FP32 and
// treat every rounding and quantising of the forward pass as the identity.
#pragma once

#include "kernels/attention_kernels.h"
#include "kernels/rounding.h"
#include "kernels/token_kernels.h"

namespace minite {

struct NormBackwardArgs {
  int64_t rows = 0;
  int64_t k = 0;
  const Bf16* x = nullptr;  // what was normalised: the sum, if there was an addend
  const Bf16* gain = nullptr;
  float epsilon = 0;
  const Bf16* grad_values = nullptr;
  const Bf16* grad_residual = nullptr;  // optional, added to grad_x
  Bf16* grad_x = nullptr;
  float* grad_gain = nullptr;  // [k], added to
};

struct SwiGluBackwardArgs {
  int64_t rows = 0;
  int64_t k = 0;
  const Bf16* gate_up = nullptr;      // [rows, 2k]
  const Bf16* grad_values = nullptr;  // [rows, k]
  Bf16* grad_gate_up = nullptr;       // may be gate_up
  float* amax = nullptr;              // optional [1], raised to the amax of grad_gate_up
};

struct RotateBackwardArgs {
  QkvArgs input;
  const Bf16* grad_q = nullptr;  // shaped as in RotateArgs
  const Bf16* grad_k = nullptr;
  const Bf16* grad_v = nullptr;
  Bf16* grad_qkv = nullptr;
  float* grad_q_gain = nullptr;  // [head_dim], added to; null without QK-norm
  float* grad_k_gain = nullptr;
};

struct ScoreBackwardArgs {
  Logits logits;
  float temperature = 1;
  const int32_t* tokens = nullptr;
  const float* log_sum_exp = nullptr;
  const float* grad_log_probs = nullptr;  // [rows]
  Bf16* grad_logits = nullptr;            // may be the logits
};

// Scaled E4M3 copies of a matrix for the FP8 backward GEMMs: byte = E4M3(x * (448 / amax)).
struct Fp8CastArgs {
  int64_t rows = 0;
  int64_t k = 0;  // a multiple of 16
  const Bf16* x = nullptr;
  const float* amax = nullptr;    // [1]
  uint8_t* plain = nullptr;       // optional [rows, k]
  uint8_t* transposed = nullptr;  // optional [k, padded_rows], zeros past `rows`
  int64_t padded_rows = 0;        // a multiple of 16
  float* multiplier = nullptr;    // [1]: amax / 448, or 1 if amax is 0
  // Optional [padded_rows], so that each expert's run of columns can start at a multiple of 16:
  // column i of `transposed` holds row sources[i] of x, or zeros if that is negative. With `plain`,
  // every row of x occurs exactly once; without, rows may repeat.
  const int32_t* sources = nullptr;
};

class BackwardKernels {
 public:
  BackwardKernels() = default;
  BackwardKernels(const BackwardKernels&) = delete;
  BackwardKernels& operator=(const BackwardKernels&) = delete;
  virtual ~BackwardKernels() = default;

  virtual void norm(const NormBackwardArgs& args, Stream stream) const = 0;
  virtual void swiglu(const SwiGluBackwardArgs& args, Stream stream) const = 0;
  virtual void rotate(const RotateBackwardArgs& args, Stream stream) const = 0;
  virtual void score(const ScoreBackwardArgs& args, Stream stream) const = 0;
  virtual void round(const RoundArgs& args, Stream stream) const = 0;
  virtual void cast_fp8(const Fp8CastArgs& args, Stream stream) const = 0;
};

}  // namespace minite
