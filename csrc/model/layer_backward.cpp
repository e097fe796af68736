#include "model/layer_backward.h"

#include <utility>

#include "ops/row_backward.h"

namespace minite {
namespace {

// Back through a norm and the linear layer after it, and into the residual stream.
at::Tensor normed_linear_backward(const Decoder& decoder, const Linear& linear,
                                  const at::Tensor& gain, const Prepared& input,
                                  const at::Tensor& grad_output, const at::Tensor& grad_amax,
                                  const at::Tensor& grad_residual, BlockGradients& gradients) {
  return norm_backward(decoder.engine,
                       {.x = input.sum,
                        .gain = gain,
                        .epsilon = decoder.config.epsilon,
                        .grad_values = gradients.through(linear, input, grad_output, grad_amax),
                        .grad_residual = grad_residual,
                        .grad_gain = gradients.buffer_for(gain)});
}

at::Tensor mlp_backward(const Decoder& decoder, const MlpBlock& mlp, LayerSteps& steps,
                        const at::Tensor& grad_output, BlockGradients& gradients) {
  at::Tensor grad = gradients.through(mlp.down, std::exchange(steps.mlp_output, {}), grad_output);
  const at::Tensor amax = mlp.gate_up.policy.backward == BackwardMode::kFp8
                              ? allocate_zeros({1}, at::kFloat, decoder.engine.device)
                              : at::Tensor();
  grad = swiglu_backward(decoder.engine, std::exchange(steps.gate_up, {}), grad, amax);
  return normed_linear_backward(decoder, mlp.gate_up, mlp.gain, std::exchange(steps.mlp_input, {}),
                                grad, amax, grad_output, gradients);
}

}  // namespace

at::Tensor layer_backward(const Decoder& decoder, const Layer& layer,
                          const PackedSequences& sequences, SavedLayer saved,
                          const at::Tensor& grad_output, BlockGradients& gradients) {
  const at::Tensor grad_residual =
      mlp_backward(decoder, layer.mlp, saved.steps, grad_output, gradients);
  const AttentionBlock& block = layer.attention;
  at::Tensor grad = gradients.through(block.out, saved.steps.attention_output, grad_residual);
  grad = rotate_backward(
      decoder.engine, saved.steps.qkv,
      sequences.backward({saved.heads, saved.attended, grad.view_as(saved.attended.out)}),
      gradients.buffer_for(block.q_gain), gradients.buffer_for(block.k_gain));
  return normed_linear_backward(decoder, block.qkv, block.gain, saved.steps.attention_input, grad,
                                {}, grad_residual, gradients);
}

}  // namespace minite
