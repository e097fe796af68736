// Mixture of experts: which experts a token goes to, and how their outputs come back together.
//
// Each token makes top_k rows. Rows are sorted by expert, and within an expert by token.
// The contract behind zero gap: a token's experts, weights and output depend on that token alone.
// No kernel waits for the device or reads a count on the host, so a graph can capture them all.
#pragma once

#include "kernels/gemm_backend.h"

namespace minite {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxTopK = 32;

// Picks each token's experts, weighs them, and sorts the rows.
//
// Experts are picked by falling logit, the lower id first on a tie; -0 ties with +0. A weight is
// exp(logit - m) / s in FP32, where m is the largest logit and s the sum of such terms, both over
// the token's own experts with `normalize` and over all experts without. Given the experts that it
// would pick, it gives the same weights. A token with a NaN logit still gets distinct, valid
// experts, and NaN weights.
struct RouteArgs {
  int64_t tokens = 0;  // tokens * top_k is below 2^31
  int32_t num_experts = 0;
  int32_t top_k = 0;
  bool normalize = false;
  bool given = false;            // `experts` is an input: valid ids, which may repeat in a token
  const Bf16* logits = nullptr;  // [tokens, num_experts]; null, with `given`, to sort only
  int32_t* experts = nullptr;    // [tokens, top_k]
  float* weights = nullptr;      // [tokens, top_k]; written if there are logits
  int32_t* offsets = nullptr;    // [num_experts + 1]: expert e has rows offsets[e] to offsets[e+1]
  int32_t* rows = nullptr;       // [tokens, top_k]: the row of each choice
  int32_t* sources = nullptr;    // [tokens * top_k]: the token of each row
  void* scratch = nullptr;       // route_scratch_bytes() long, not zeroed
};

// From sum = addend (or 0), takes sum = fma(weights[t, j], x[rows[t, j]], sum) for rising j, and
// rounds once. Without weights it is the backward pass of sending tokens to their rows.
struct CombineArgs {
  int64_t tokens = 0;
  int32_t top_k = 0;
  int64_t width = 0;               // a multiple of 16
  const Bf16* x = nullptr;         // [tokens * top_k, width]
  const int32_t* rows = nullptr;   // [tokens, top_k]
  const float* weights = nullptr;  // [tokens, top_k]; null: all 1
  const Bf16* addend = nullptr;    // optional [tokens, width]
  Bf16* out = nullptr;             // [tokens, width]
};

// grad_x[rows[t, j]] = weights[t, j] * grad_out[t]; grad_weights[t, j] = grad_out[t] . x[rows[t,
// j]].
struct CombineBackwardArgs {
  CombineArgs forward;  // with weights; its addend and out are not used
  const Bf16* grad_out = nullptr;
  Bf16* grad_x = nullptr;  // may be x
  float* grad_weights = nullptr;
  float* amax = nullptr;  // optional [1], raised to the amax of grad_x
};

class RoutingKernels {
 public:
  RoutingKernels() = default;
  RoutingKernels(const RoutingKernels&) = delete;
  RoutingKernels& operator=(const RoutingKernels&) = delete;
  virtual ~RoutingKernels() = default;

  [[nodiscard]] virtual int64_t route_scratch_bytes(int64_t tokens, int32_t num_experts,
                                                    int32_t top_k) const = 0;
  virtual void route(const RouteArgs& args, Stream stream) const = 0;
  virtual void combine(const CombineArgs& args, Stream stream) const = 0;
  virtual void combine_backward(const CombineBackwardArgs& args, Stream stream) const = 0;
};

}  // namespace minite
