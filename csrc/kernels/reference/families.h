// The reference back end: scalar loops that define what the other back ends compute.
#pragma once

#include <cmath>

#include "format/fp8.h"
#include "kernels/backend.h"

namespace minite::reference {

const GemmBackend& gemm_backend();
const FormatKernels& format_kernels();
const AttentionKernels& attention_kernels();
const TokenKernels& token_kernels();
const BackwardKernels& backward_kernels();
const RoutingKernels& routing_kernels();
void attend_backward(const AttendBackwardArgs& args, Stream stream);

// The two halves of route().
void choose_experts(const RouteArgs& args, int64_t first_token, int64_t end_token);
void sort_rows(const RouteArgs& args);

// The GEMM of `rows` output rows of one expert. The caller sets its `x`.
GemmArgs expert_gemm(const GroupedGemmArgs& args, int32_t expert, int64_t first_row, int64_t rows);

// How many rows cast_fp8() walks, and the row of x behind each: negative for padding.
inline int64_t cast_rows(const Fp8CastArgs& args) {
  return args.transposed != nullptr ? args.padded_rows : args.rows;
}

inline int64_t cast_source(const Fp8CastArgs& args, int64_t row) {
  if (args.sources != nullptr && args.transposed != nullptr) return args.sources[row];
  return row < args.rows ? row : -1;
}

inline float inverse_rms(const Bf16* x, int64_t count, float epsilon) {
  double squares = 0;
  for (int64_t i = 0; i < count; ++i) squares += double{to_float(x[i])} * to_float(x[i]);
  return static_cast<float>(1.0 / std::sqrt(squares / static_cast<double>(count) + epsilon));
}

inline float sigmoid(float x) { return 1.0F / (1.0F + std::exp(-x)); }

}  // namespace minite::reference
