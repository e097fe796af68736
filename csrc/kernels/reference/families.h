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

inline float inverse_rms(const Bf16* x, int64_t count, float epsilon) {
  double squares = 0;
  for (int64_t i = 0; i < count; ++i) squares += double{to_float(x[i])} * to_float(x[i]);
  return static_cast<float>(1.0 / std::sqrt(squares / static_cast<double>(count) + epsilon));
}

inline float sigmoid(float x) { return 1.0F / (1.0F + std::exp(-x)); }

}  // namespace minite::reference
