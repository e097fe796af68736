// The backward pass of causal attention, for rows in which the answers to a prompt follow it.
//
// The queries that see a key are then the rows from its own up to some end, so a shared prompt
// needs no copies, and sequences no padding. Sums may come in any order.
#pragma once

#include "kernels/attention_kernels.h"

namespace minite {

inline constexpr int kGradientHeadDim = 128;
inline constexpr int kJobKeys = 128;
inline constexpr int kJobRowStep = 64;

inline bool has_gradient_jobs(AttentionShape shape) {
  return shape.head_dim == kGradientHeadDim && shape.window == 0;
}

// Each of at most kJobKeys keys meets those of the rows that are not before its own.
struct KeyJob {
  int32_t first_key;
  int32_t end_key;
  int32_t first_row;  // a multiple of kJobRowStep
  int32_t end_row;
};

struct AttendBackwardArgs {
  AttentionShape shape;
  int64_t rows = 0;
  int64_t num_jobs = 0;
  const KeyJob* jobs = nullptr;
  const Bf16* q = nullptr;  // [rows, heads, head_dim], as are out, grad_out and grad_q
  const Bf16* k = nullptr;  // [rows, kv_heads, head_dim], as are v, grad_k and grad_v
  const Bf16* v = nullptr;
  const Bf16* out = nullptr;
  const float* log_sum_exp = nullptr;  // [heads, rows]
  const Bf16* grad_out = nullptr;
  float* scratch = nullptr;  // gradient_scratch_floats() of them, with any values
  Bf16* grad_q = nullptr;
  float* grad_k = nullptr;  // added to
  float* grad_v = nullptr;
};

inline int64_t gradient_scratch_floats(AttentionShape shape, int64_t rows) {
  return (rows + kJobRowStep - 1) / kJobRowStep * kJobRowStep * shape.heads * (shape.head_dim + 2);
}

using AttendBackward = void (*)(const AttendBackwardArgs& args, Stream stream);

}  // namespace minite
