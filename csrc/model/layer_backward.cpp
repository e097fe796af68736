#include "model/layer_backward.h"

#include <utility>

#include "ops/rows/row_backward.h"

namespace minite {
namespace {

// Back through a norm, and into the residual stream.
at::Tensor residual_backward(const Decoder& decoder, const Layer& layer, const at::Tensor& gain,
                             const Prepared& input, const at::Tensor& grad_values,
                             const at::Tensor& grad_residual, BlockGradients& gradients) {
  return norm_backward(decoder.engine, {.x = input.sum,
                                        .gain = gain,
                                        .epsilon = layer.config.epsilon,
                                        .grad_values = grad_values,
                                        .grad_residual = grad_residual,
                                        .grad_gain = gradients.buffer_for(gain)});
}

// From the gradient of the residual stream to that of a block's own output.
at::Tensor branch_backward(const Decoder& decoder, const Layer& layer, const at::Tensor& post_gain,
                           at::Tensor& branch, const at::Tensor& grad, BlockGradients& gradients) {
  if (!post_gain.defined()) return grad;
  return residual_backward(decoder, layer, post_gain, {.sum = std::exchange(branch, {})}, grad, {},
                           gradients);
}

// Where the kernel that makes a layer's output gradient leaves its amax, if the layer needs it.
at::Tensor amax_for(const Linear& linear) {
  return linear.policy.backward == BackwardMode::kFp8
             ? allocate_zeros({1}, at::kFloat, linear.engine.device)
             : at::Tensor();
}

// Back through down, SwiGLU and gate_up.
at::Tensor gated_backward(const Decoder& decoder, const Layer& layer, LayerSteps& steps,
                          at::Tensor grad, const at::Tensor& grad_amax, BlockGradients& gradients) {
  const MlpBlock& mlp = layer.mlp;
  grad = gradients.through(mlp.down, std::exchange(steps.mlp_output, {}), grad, grad_amax);
  if (!mlp.sparse()) {
    decoder.record(layer.name, "mlp.swiglu.gradient", grad);
  } else if (decoder.trace != nullptr) {
    decoder.record(layer.name, "mlp.experts.swiglu.gradient",
                   grad.index_select(0, steps.routing.rows.flatten()));
  }
  const at::Tensor amax = amax_for(mlp.gate_up);
  grad = swiglu_backward(decoder.engine, layer.config.gate, std::exchange(steps.gate_up, {}), grad,
                         amax);
  return gradients.through(mlp.gate_up, steps.mlp_input, grad, amax);
}

at::Tensor experts_backward(const Decoder& decoder, const Layer& layer, LayerSteps& steps,
                            const at::Tensor& grad_output, BlockGradients& gradients) {
  const MlpBlock& mlp = layer.mlp;
  const at::Tensor amax = amax_for(mlp.down);
  auto [grad_outputs, grad_weights] = combine_backward(
      decoder.engine, std::exchange(steps.expert_outputs, {}), steps.routing, grad_output, amax);
  const at::Tensor grad_rows =
      gated_backward(decoder, layer, steps, std::move(grad_outputs), amax, gradients);
  const at::Tensor through_router = gradients.through(
      mlp.router, {.values = steps.mlp_input.values},
      route_backward(decoder.config.router, steps.router_logits, steps.routing, grad_weights));
  return combine(decoder.engine, grad_rows, steps.routing.rows, {}, through_router);
}

at::Tensor mlp_backward(const Decoder& decoder, const Layer& layer, LayerSteps& steps,
                        const at::Tensor& grad_output, BlockGradients& gradients) {
  const MlpBlock& mlp = layer.mlp;
  at::Tensor grad =
      branch_backward(decoder, layer, mlp.post_gain, steps.mlp_branch, grad_output, gradients);
  grad = mlp.sparse() ? experts_backward(decoder, layer, steps, grad, gradients)
                      : gated_backward(decoder, layer, steps, grad, {}, gradients);
  decoder.record(layer.name + layer.config.mlp_norm(), ".gradient", grad);
  return residual_backward(decoder, layer, mlp.gain, std::exchange(steps.mlp_input, {}), grad,
                           grad_output, gradients);
}

}  // namespace

at::Tensor layer_backward(const Decoder& decoder, const Layer& layer,
                          const RaggedSequences& sequences, SavedLayer saved,
                          const at::Tensor& grad_output, BlockGradients& gradients) {
  const at::Tensor grad_residual =
      mlp_backward(decoder, layer, saved.steps, grad_output, gradients);
  const AttentionBlock& block = layer.attention;
  at::Tensor grad = branch_backward(decoder, layer, block.post_gain, saved.steps.attention_branch,
                                    grad_residual, gradients);
  grad = gradients.through(block.out, saved.steps.attention_output, grad);
  decoder.record(layer.name, "self_attn.attention.gradient", grad);
  grad = rotate_backward(
      decoder.engine, saved.steps.qkv,
      sequences.backward(decoder.engine,
                         {saved.heads, saved.attended, grad.view_as(saved.attended.out)},
                         layer.config.window),
      gradients.buffer_for(block.q_gain), gradients.buffer_for(block.k_gain));
  grad = gradients.through(block.qkv, saved.steps.attention_input, grad);
  decoder.record(layer.name, "input_layernorm.gradient", grad);
  return residual_backward(decoder, layer, block.gain, saved.steps.attention_input, grad,
                           grad_residual, gradients);
}

}  // namespace minite
