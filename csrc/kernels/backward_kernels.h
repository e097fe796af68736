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
  bool gelu = false;                  // the step was RowOp::kGeGlu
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
  bool swiglu = false;  // x is [rows, 2k], gate then up, and what is cast is silu(gate) * up
};

// Turns a BF16 gradient into FP32, or adds it to one.
struct WidenArgs {
  int64_t count = 0;  // a multiple of 16
  const Bf16* x = nullptr;
  float* out = nullptr;
  bool add = false;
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
  virtual void widen(const WidenArgs& args, Stream stream) const = 0;
  virtual void round(const RoundArgs& args, Stream stream) const = 0;
  virtual void cast_fp8(const Fp8CastArgs& args, Stream stream) const = 0;
};

inline constexpr int kExpertColumnTile = 128;

// out[e] = grad[:, columns of e] * values[:, columns of e]^T, times both multipliers.
struct ExpertWeightGradientArgs {
  int32_t num_experts = 0;
  int64_t n = 0;  // n and k are multiples of 16
  int64_t k = 0;
  int64_t columns = 0;
  // [num_experts]; each has a positive multiple of kExpertColumnTile. Null if one has all columns,
  // which are then a positive multiple of 16.
  const int32_t* ends = nullptr;
  const uint8_t* grad = nullptr;    // E4M3 [n, columns]
  const uint8_t* values = nullptr;  // E4M3 [k, columns]
  const float* grad_multiplier = nullptr;
  const float* values_multiplier = nullptr;
  float* out = nullptr;  // [num_experts, n, k]
  bool add = false;      // the product may be rounded to BF16 before it is added
};

// The FP8 backward GEMMs of experts. One weight counts as one expert.
class ExpertGradientKernels {
 public:
  ExpertGradientKernels() = default;
  ExpertGradientKernels(const ExpertGradientKernels&) = delete;
  ExpertGradientKernels& operator=(const ExpertGradientKernels&) = delete;
  virtual ~ExpertGradientKernels() = default;

  // Both operands are plain E4M3 with multipliers, and there are no sources.
  virtual void input(const GroupedGemmArgs& args, Stream stream) const = 0;
  virtual void weight(const ExpertWeightGradientArgs& args, Stream stream) const = 0;
};

}  // namespace minite
