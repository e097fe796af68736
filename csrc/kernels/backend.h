// A back end: one implementation of each family of kernels.
//
// Kernels trust their arguments; csrc/ops checks them. A failed launch throws std::runtime_error.
#pragma once

#include "kernels/attention_gradients.h"
#include "kernels/attention_kernels.h"
#include "kernels/backward_kernels.h"
#include "kernels/format_kernels.h"
#include "kernels/gemm_backend.h"
#include "kernels/routing_kernels.h"
#include "kernels/token_kernels.h"

namespace minite {

struct Backend {
  const char* name;
  const GemmBackend& gemm;
  const FormatKernels& format;
  const AttentionKernels& attention;
  const TokenKernels& tokens;
  const BackwardKernels& backward;
  const RoutingKernels& routing;
  // Optional: torch stands in.
  AttendBackward attend_backward = nullptr;
  const ExpertGradientKernels* expert_gradients = nullptr;
};

const Backend& reference_backend();
const Backend& cpu_backend();

// In the CUDA library. They differ in their GEMMs, and `hopper` in its attention too.
const Backend& hopper_backend();
const Backend& blackwell_backend();
const Backend& tensor_core_backend();

}  // namespace minite
