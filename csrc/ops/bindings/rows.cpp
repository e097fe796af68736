// The token kernels and the row-wise backward kernels as checked operators, for conformance tests
// and benchmarks. Checking tokens waits for the device; `check_values=False` skips that.
#include <torch/library.h>

#include <array>
#include <bit>

#include "ops/bindings/common.h"
#include "ops/rows/row_backward.h"
#include "ops/rows/tokens.h"

namespace minite {
namespace {

using ThreeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

struct Call {
  Call(const char* op, std::string_view backend, const at::Tensor& first)
      : engine(select_engine(backend, first.device())),
        scope(engine.device),
        check(op, engine.device) {}

  [[nodiscard]] at::Tensor matrix(const char* name, const at::Tensor& tensor) const {
    at::Tensor result = check.input(name, tensor, at::kBFloat16, {kAnySize, kAnySize});
    TORCH_CHECK_VALUE(tensor.size(1) > 0, name, " has no columns");
    return result;
  }

  [[nodiscard]] at::Tensor blocked_matrix(const char* name, const at::Tensor& tensor) const {
    at::Tensor result = matrix(name, tensor);
    check.whole_blocks("the row length", tensor.size(1));
    return result;
  }

  [[nodiscard]] at::Tensor targets(const at::Tensor& tokens, const at::Tensor& logits,
                                   double temperature, bool check_values) const {
    TORCH_CHECK_VALUE(temperature > 0, "temperature must be positive, got ", temperature);
    if (check_values) check.range("tokens", tokens, 0, logits.size(1));
    return check.input("tokens", tokens, at::kInt, {logits.size(0)});
  }

  Engine engine;
  OpScope scope;
  Checker check;
};

at::Tensor embed_op(const at::Tensor& table, const at::Tensor& tokens, std::string_view backend) {
  const Call call("embed", backend, table);
  const at::Tensor rows = call.blocked_matrix("table", table);
  call.check.range("tokens", tokens, -1, table.size(0));
  return embed(call.engine, rows, call.check.input("tokens", tokens, at::kInt, {kAnySize}));
}

ThreeTensors score_op(const at::Tensor& logits, const at::Tensor& tokens, double temperature,
                      std::string_view backend, bool check_values) {
  const Call call("score", backend, logits);
  const at::Tensor values = call.matrix("logits", logits);
  const Scores scores =
      score(call.engine, values, call.targets(tokens, values, temperature, check_values),
            static_cast<float>(temperature));
  return {scores.log_probs, scores.entropy, scores.log_sum_exp};
}

at::Tensor score_backward_op(const at::Tensor& logits, const at::Tensor& tokens,
                             const at::Tensor& log_sum_exp, const at::Tensor& grad_log_probs,
                             double temperature, std::string_view backend, bool check_values) {
  const Call call("score_backward", backend, logits);
  const at::Tensor values = call.matrix("logits", logits);
  at::Tensor grad = allocate(values.sizes(), at::kBFloat16, values.device());
  score_backward(call.engine,
                 {values, call.targets(tokens, values, temperature, check_values),
                  static_cast<float>(temperature),
                  call.check.input("log_sum_exp", log_sum_exp, at::kFloat, tokens.sizes()),
                  call.check.input("grad_log_probs", grad_log_probs, at::kFloat, tokens.sizes())},
                 grad);
  return grad;
}

// One step of ChooseArgs. Returns the drawn tokens (-1 in idle rows), their log-probs and
// entropies, and the rows' next positions.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> choose_op(
    const at::Tensor& logits, const at::Tensor& keys, const at::Tensor& positions,
    double temperature, double top_p, int64_t top_k, const OptionalTensor& last_positions,
    const OptionalTensor& stop_tokens, std::string_view backend) {
  const Call call("choose", backend, logits);
  const at::Tensor values = call.matrix("logits", logits);
  TORCH_CHECK_VALUE(temperature >= 0 && top_p > 0 && top_k >= 0,
                    "choose: needs temperature >= 0, top_p > 0 and top_k >= 0, got ", temperature,
                    ", ", top_p, " and ", top_k);
  const int64_t rows = values.size(0);
  const c10::Device device = values.device();
  const at::Tensor stops = call.check.optional("stop_tokens", stop_tokens, at::kInt, {kAnySize});
  const SamplingParams params{static_cast<float>(temperature), static_cast<float>(top_p),
                              static_cast<int32_t>(std::min(top_k, values.size(1))),
                              static_cast<int32_t>(stops.defined() ? stops.numel() : 0)};
  const auto words = std::bit_cast<std::array<int32_t, sizeof params / sizeof(int32_t)>>(params);
  const at::Tensor device_params = upload(words, device).repeat({rows});
  const at::Tensor row_keys = call.check.input("keys", keys, at::kLong, {rows});
  const at::Tensor next = call.check.input("positions", positions, at::kInt, {rows}).clone();
  const at::Tensor last =
      last_positions ? call.check.input("last_positions", *last_positions, at::kInt, {rows})
                     : next.add(1);
  const at::Tensor fed = allocate({rows}, at::kInt, device);
  const at::Tensor counts = allocate_zeros({rows}, at::kInt, device);
  const at::Tensor tokens = allocate({rows}, at::kInt, device).fill_(-1);
  const at::Tensor log_probs = allocate_zeros({rows}, at::kFloat, device);
  const at::Tensor entropy = allocate_zeros({rows}, at::kFloat, device);
  call.engine.kernels->tokens.choose({.logits = {rows, values.size(1), pointer<Bf16>(values)},
                                      .params = pointer<SamplingParams>(device_params),
                                      .stop_tokens = pointer<int32_t>(stops),
                                      .keys = pointer<uint64_t>(row_keys),
                                      .last_positions = pointer<int32_t>(last),
                                      .tokens = pointer<int32_t>(fed),
                                      .positions = pointer<int32_t>(next),
                                      .counts = pointer<int32_t>(counts),
                                      .capacity = 1,
                                      .out_tokens = pointer<int32_t>(tokens),
                                      .out_log_probs = pointer<float>(log_probs),
                                      .out_entropy = pointer<float>(entropy)},
                                     call.engine.stream());
  return {tokens, log_probs, entropy, next};
}

std::tuple<at::Tensor, at::Tensor> norm_backward_op(const at::Tensor& x, const at::Tensor& gain,
                                                    double epsilon, const at::Tensor& grad_values,
                                                    const OptionalTensor& grad_residual,
                                                    std::string_view backend) {
  const Call call("norm_backward", backend, x);
  const NormBackwardInput input{
      call.blocked_matrix("x", x),
      call.check.input("gain", gain, at::kBFloat16, {x.size(1)}),
      static_cast<float>(epsilon),
      call.check.input("grad_values", grad_values, at::kBFloat16, x.sizes()),
      call.check.optional("grad_residual", grad_residual, at::kBFloat16, x.sizes()),
      allocate_zeros({x.size(1)}, at::kFloat, x.device())};
  return {norm_backward(call.engine, input), input.grad_gain};
}

std::tuple<at::Tensor, at::Tensor> swiglu_backward_op(const at::Tensor& gate_up,
                                                      const at::Tensor& grad_values,
                                                      std::string_view backend, bool gelu) {
  const Call call("swiglu_backward", backend, gate_up);
  const at::Tensor grad = call.blocked_matrix("grad_values", grad_values);
  const at::Tensor input =
      call.check.input("gate_up", gate_up, at::kBFloat16, {grad.size(0), 2 * grad.size(1)});
  const at::Tensor amax = allocate_zeros({1}, at::kFloat, input.device());
  return {swiglu_backward(call.engine, gelu ? RowOp::kGeGlu : RowOp::kSwiGlu, input, grad, amax),
          amax};
}

ThreeTensors cast_fp8_op(const at::Tensor& x, const at::Tensor& amax, std::string_view backend,
                         const OptionalTensor& sources) {
  const Call call("cast_fp8", backend, x);
  const at::Tensor matrix = call.blocked_matrix("x", x);
  const at::Tensor scale = call.check.input("amax", amax, at::kFloat, {1});
  const at::Tensor places = call.check.optional("sources", sources, at::kInt, {kAnySize});
  if (sources) {
    call.check.whole_blocks("the length of sources", places.size(0));
    call.check.range("sources", places, -1, x.size(0));
  }
  const Fp8Copies copies = cast_fp8(call.engine, {matrix, scale, places}, true, true);
  return {copies.plain, copies.transposed, copies.multiplier};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(minite, library) {
  library.def("embed(Tensor table, Tensor tokens, str backend='auto') -> Tensor", &embed_op);
  library.def(
      "score(Tensor logits, Tensor tokens, float temperature=1., str backend='auto', "
      "bool check_values=True) -> (Tensor log_probs, Tensor entropy, Tensor log_sum_exp)",
      &score_op);
  library.def(
      "score_backward(Tensor logits, Tensor tokens, Tensor log_sum_exp, Tensor grad_log_probs, "
      "float temperature=1., str backend='auto', bool check_values=True) -> Tensor",
      &score_backward_op);
  library.def(
      "choose(Tensor logits, Tensor keys, Tensor positions, float temperature=1., float top_p=1., "
      "int top_k=0, Tensor? last_positions=None, Tensor? stop_tokens=None, str backend='auto') -> "
      "(Tensor tokens, Tensor log_probs, Tensor entropy, Tensor next_positions)",
      &choose_op);
  library.def(
      "norm_backward(Tensor x, Tensor gain, float epsilon, Tensor grad_values, "
      "Tensor? grad_residual=None, str backend='auto') -> (Tensor grad_x, Tensor grad_gain)",
      &norm_backward_op);
  library.def(
      "swiglu_backward(Tensor gate_up, Tensor grad_values, str backend='auto', bool gelu=False) -> "
      "(Tensor grad_gate_up, Tensor amax)",
      &swiglu_backward_op);
  library.def(
      "cast_fp8(Tensor x, Tensor amax, str backend='auto', Tensor? sources=None) -> "
      "(Tensor plain, Tensor transposed, Tensor multiplier)",
      &cast_fp8_op);
}

}  // namespace minite
