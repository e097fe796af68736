// Sending tokens to experts and back, on dense tensors. See kernels/routing_kernels.h.
// Nothing here waits for the device.
#pragma once

#include "ops/runtime/engine.h"
#include "ops/runtime/tensors.h"

namespace minite {

struct RouterShape {
  int64_t num_experts = 0;
  int64_t top_k = 0;
  bool normalize = false;  // a token's weights add up to 1
};

// A ValueError if the kernels cannot take it.
void check_router_shape(RouterShape shape);

// Which expert each row of a grouped GEMM belongs to, and which token it reads. All int32.
struct Groups {
  at::Tensor offsets{};  // [num_experts + 1]
  at::Tensor sources{};  // [rows]; undefined if the input is in rows already

  // As torch's grouped GEMMs take them.
  [[nodiscard]] at::Tensor ends() const {
    return offsets.defined() ? offsets.slice(0, 1) : offsets;
  }
};

struct Routing {
  at::Tensor experts{};  // int32 [tokens, top_k]
  at::Tensor weights{};  // FP32 [tokens, top_k]; undefined without logits
  at::Tensor rows{};     // int32 [tokens, top_k]
  Groups groups{};
};

// From BF16 logits [tokens, num_experts], or the experts `given`, or both.
Routing route(const Engine& engine, RouterShape shape, const at::Tensor& logits,
              const at::Tensor& given = {});

// The BF16 gradient of the logits. The choice of experts has none.
at::Tensor route_backward(RouterShape shape, const at::Tensor& logits, const Routing& routing,
                          const at::Tensor& grad_weights);

// BF16 [tokens, width]. `weights` and `addend` are optional.
at::Tensor combine(const Engine& engine, const at::Tensor& x, const at::Tensor& rows,
                   const at::Tensor& weights, const at::Tensor& addend = {});

struct CombineGradients {
  at::Tensor x;
  at::Tensor weights;
};

// `amax`, if defined, is raised to that of the gradient of x.
CombineGradients combine_backward(const Engine& engine, const at::Tensor& x, const Routing& routing,
                                  const at::Tensor& grad_out, const at::Tensor& amax);

}  // namespace minite
