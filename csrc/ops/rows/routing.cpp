#include "ops/rows/routing.h"

#include "ops/runtime/profile.h"

namespace minite {
namespace {

CombineArgs combine_args(const at::Tensor& x, const at::Tensor& rows, const at::Tensor& weights) {
  return {.tokens = rows.size(0),
          .top_k = static_cast<int32_t>(rows.size(1)),
          .width = x.size(1),
          .x = pointer<Bf16>(x),
          .rows = pointer<int32_t>(rows),
          .weights = pointer<float>(weights)};
}

}  // namespace

void check_router_shape(RouterShape shape) {
  TORCH_CHECK_VALUE(shape.num_experts > 0 && shape.num_experts <= kMaxExperts,
                    "the number of experts must be from 1 to ", kMaxExperts, ", got ",
                    shape.num_experts);
  const int64_t most = std::min<int64_t>(shape.num_experts, kMaxTopK);
  TORCH_CHECK_VALUE(shape.top_k > 0 && shape.top_k <= most,
                    "the number of experts for each token must be from 1 to ", most, ", got ",
                    shape.top_k);
}

Routing route(const Engine& engine, RouterShape shape, const at::Tensor& logits,
              const at::Tensor& given) {
  const ProfileRange range("minite::routing");
  const int64_t tokens = (given.defined() ? given : logits).size(0);
  TORCH_CHECK_VALUE(tokens * shape.top_k <= INT32_MAX, "one pass cannot route ", tokens,
                    " tokens: split them into micro-batches");
  const auto integers = [&](at::IntArrayRef sizes) {
    return allocate(sizes, at::kInt, engine.device);
  };
  Routing routing{.experts = given.defined() ? given : integers({tokens, shape.top_k}),
                  .rows = integers({tokens, shape.top_k}),
                  .groups = {integers({shape.num_experts + 1}), integers({tokens * shape.top_k})}};
  if (logits.defined()) {
    routing.weights = allocate({tokens, shape.top_k}, at::kFloat, engine.device);
  }
  if (tokens == 0) {
    routing.groups.offsets.zero_();
    return routing;
  }
  const RoutingKernels& kernels = engine.kernels->routing;
  const auto num_experts = static_cast<int32_t>(shape.num_experts);
  const auto top_k = static_cast<int32_t>(shape.top_k);
  const at::Tensor scratch =
      allocate({kernels.route_scratch_bytes(tokens, num_experts, top_k)}, at::kByte, engine.device);
  kernels.route({.tokens = tokens,
                 .num_experts = num_experts,
                 .top_k = top_k,
                 .normalize = shape.normalize,
                 .given = given.defined(),
                 .logits = pointer<Bf16>(logits),
                 .experts = pointer<int32_t>(routing.experts),
                 .weights = pointer<float>(routing.weights),
                 .offsets = pointer<int32_t>(routing.groups.offsets),
                 .rows = pointer<int32_t>(routing.rows),
                 .sources = pointer<int32_t>(routing.groups.sources),
                 .scratch = scratch.data_ptr()},
                engine.stream());
  return routing;
}

at::Tensor route_backward(RouterShape shape, const at::Tensor& logits, const Routing& routing,
                          const at::Tensor& grad_weights) {
  const ProfileRange range("minite::routing");
  // A softmax's gradient is p * g - p * sum(p * g), here over the token's own experts or over all.
  const at::Tensor own = routing.weights.mul(grad_weights);
  const at::Tensor negated_sum = own.sum(1, /*keepdim=*/true).neg_();
  const at::Tensor grad = shape.normalize
                              ? allocate_zeros(logits.sizes(), at::kFloat, logits.device())
                              : logits.softmax(1, at::kFloat).mul_(negated_sum);
  if (shape.normalize) own.addcmul_(routing.weights, negated_sum);
  return grad.scatter_add_(1, routing.experts.to(at::kLong), own).to(at::kBFloat16);
}

at::Tensor combine(const Engine& engine, const at::Tensor& x, const at::Tensor& rows,
                   const at::Tensor& weights, const at::Tensor& addend) {
  const ProfileRange range("minite::routing");
  at::Tensor out = allocate({rows.size(0), x.size(1)}, at::kBFloat16, engine.device);
  CombineArgs args = combine_args(x, rows, weights);
  args.addend = pointer<Bf16>(addend);
  args.out = pointer<Bf16>(out);
  if (args.tokens > 0) engine.kernels->routing.combine(args, engine.stream());
  return out;
}

CombineGradients combine_backward(const Engine& engine, const at::Tensor& x, const Routing& routing,
                                  const at::Tensor& grad_out, const at::Tensor& amax) {
  const ProfileRange range("minite::routing");
  CombineGradients grad{allocate(x.sizes(), at::kBFloat16, engine.device),
                        allocate(routing.rows.sizes(), at::kFloat, engine.device)};
  if (x.numel() == 0) return grad;
  engine.kernels->routing.combine_backward(
      {.forward = combine_args(x, routing.rows, routing.weights),
       .grad_out = pointer<Bf16>(grad_out),
       .grad_x = pointer<Bf16>(grad.x),
       .grad_weights = pointer<float>(grad.weights),
       .amax = pointer<float>(amax)},
      engine.stream());
  return grad;
}

}  // namespace minite
