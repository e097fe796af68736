// The routing kernels as checked operators. Checking indices waits for the device;
// `check_values=False` skips that.
#include "ops/rows/routing.h"

#include <torch/library.h>

#include "ops/bindings/common.h"

namespace minite {
namespace {

std::tuple<at::Tensor, OptionalTensor, at::Tensor, at::Tensor, at::Tensor> route_op(
    const OptionalTensor& logits, int64_t num_experts, int64_t top_k, bool normalize,
    const OptionalTensor& experts, std::string_view backend, bool check_values) {
  TORCH_CHECK_VALUE(logits || experts, "route: needs logits, experts or both");
  const at::Tensor& first = logits ? *logits : *experts;
  const Engine engine = select_engine(backend, first.device());
  const OpScope scope(engine.device);
  const Checker check("route", engine.device);
  const RouterShape shape{num_experts, top_k, normalize};
  check_router_shape(shape);
  const at::Tensor scores =
      check.optional("logits", logits, at::kBFloat16, {kAnySize, num_experts});
  const at::Tensor given =
      check.optional("experts", experts, at::kInt, {logits ? logits->size(0) : kAnySize, top_k});
  if (experts && check_values) check.range("experts", given, 0, num_experts);
  const Routing routing = route(engine, shape, scores, given);
  return {routing.experts, if_defined(routing.weights), routing.groups.offsets, routing.rows,
          routing.groups.sources};
}

// Checks what combine and its backward pass share.
struct CombineCall {
  CombineCall(const char* op, const at::Tensor& given_x, const at::Tensor& rows,
              const OptionalTensor& weights, std::string_view backend, bool check_values)
      : engine(select_engine(backend, given_x.device())),
        scope(engine.device),
        check(op, engine.device),
        x(check.input("x", given_x, at::kBFloat16, {rows.numel(), kAnySize})),
        routing{.weights = check.optional("weights", weights, at::kFloat, rows.sizes()),
                .rows = check.input("rows", rows, at::kInt, {kAnySize, kAnySize})} {
    check.whole_blocks("the row length", x.size(1));
    check_router_shape({kMaxExperts, rows.size(1)});
    if (check_values) check.range("rows", rows, 0, x.size(0));
  }

  [[nodiscard]] at::Tensor per_token(const char* name, const OptionalTensor& tensor) const {
    return check.optional(name, tensor, at::kBFloat16, {routing.rows.size(0), x.size(1)});
  }

  Engine engine;
  OpScope scope;
  Checker check;
  at::Tensor x;
  Routing routing;
};

at::Tensor combine_op(const at::Tensor& x, const at::Tensor& rows, const OptionalTensor& weights,
                      const OptionalTensor& addend, std::string_view backend, bool check_values) {
  const CombineCall call("combine", x, rows, weights, backend, check_values);
  return combine(call.engine, call.x, call.routing.rows, call.routing.weights,
                 call.per_token("addend", addend));
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> combine_backward_op(
    const at::Tensor& x, const at::Tensor& rows, const at::Tensor& weights,
    const at::Tensor& grad_out, std::string_view backend, bool check_values) {
  const CombineCall call("combine_backward", x, rows, weights, backend, check_values);
  const at::Tensor amax = allocate_zeros({1}, at::kFloat, x.device());
  const CombineGradients grad = combine_backward(call.engine, call.x, call.routing,
                                                 call.per_token("grad_out", grad_out), amax);
  return {grad.x, grad.weights, amax};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(minite, library) {
  library.def(
      "route(Tensor? logits, int num_experts, int top_k, bool normalize=False, "
      "Tensor? experts=None, str backend='auto', bool check_values=True) -> "
      "(Tensor experts, Tensor? weights, Tensor offsets, Tensor rows, Tensor sources)",
      &route_op);
  library.def(
      "combine(Tensor x, Tensor rows, Tensor? weights=None, Tensor? addend=None, "
      "str backend='auto', bool check_values=True) -> Tensor",
      &combine_op);
  library.def(
      "combine_backward(Tensor x, Tensor rows, Tensor weights, Tensor grad_out, "
      "str backend='auto', bool check_values=True) -> "
      "(Tensor grad_x, Tensor grad_weights, Tensor amax)",
      &combine_backward_op);
}

}  // namespace minite
