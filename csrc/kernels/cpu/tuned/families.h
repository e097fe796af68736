// The tuned kernels. Each file here is compiled once for each instruction set.
#pragma once

#include "kernels/backend.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd/vector.h"
#include "kernels/cpu/threads.h"

MINITE_SIMD_BEGIN

const GemmBackend& gemm_backend();
const FormatKernels& format_kernels();
const AttentionKernels& attention_kernels();
const TokenKernels& token_kernels();
const BackwardKernels& backward_kernels();
const RoutingKernels& routing_kernels();

// Does nothing if `amax` is null.
MINITE_SIMD void raise_amax(float* amax, const Matrix& x, Stream stream) {
  if (amax == nullptr) return;
  float own = 0;
  format_kernels().amax(x, false, &own, stream);
  *amax = max_magnitude(*amax, own);
}

// `count` is a multiple of 16.
MINITE_SIMD float inverse_rms(const Bf16* x, int64_t count, float epsilon) {
  const float squares = sum_over(count, [&](int64_t i) { return load(x + i) * load(x + i); });
  return 1.0F / std::sqrt(squares / static_cast<float>(count) + epsilon);
}

MINITE_SIMD Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp(-x)); }
MINITE_SIMD Floats gelu_logits(Floats x) { return x * (kGeluLinear + kGeluCubic * (x * x)); }

MINITE_SIMD_END
