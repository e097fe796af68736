#include "model/layer.h"

#include "ops/tokens.h"

namespace minite {
namespace {

RowInput normed(const Decoder& decoder, const Hidden& input, const at::Tensor& gain) {
  return {RowOp::kNorm, input.x, input.addend, gain, decoder.config.epsilon};
}

// Runs a layer's linear steps, and records them for a trace or a backward pass.
class Projector {
 public:
  Projector(const Decoder& decoder, const Layer& layer, bool keep)
      : decoder_(decoder), layer_(layer), keep_(keep) {}

  at::Tensor operator()(const Linear& linear, const RowInput& input, const char* input_name,
                        const char* output_name, Prepared& kept) const {
    const Prepared prepared = prepare_input(linear, input, keep_ || decoder_.trace != nullptr);
    kept = keep_ ? Prepared{prepared.rows, prepared.sum, prepared.values, {}, prepared.multipliers}
                 : Prepared{.sum = prepared.sum};
    decoder_.record(layer_.name, input_name, prepared.values);
    at::Tensor output = multiply(linear, prepared);
    decoder_.record(layer_.name, output_name, output);
    return output;
  }

  QkvInput qkv(const Hidden& input, const at::Tensor& positions, Prepared& kept) const {
    const AttentionBlock& block = layer_.attention;
    return {.shape = decoder_.config.attention,
            .qkv = (*this)(block.qkv, normed(decoder_, input, block.gain), "input_layernorm",
                           "self_attn.qkv_proj", kept),
            .positions = positions,
            .rope = decoder_.rope,
            .q_gain = block.q_gain,
            .k_gain = block.k_gain,
            .epsilon = decoder_.config.epsilon};
  }

 private:
  const Decoder& decoder_;
  const Layer& layer_;
  bool keep_;
};

}  // namespace

Hidden embed_tokens(const Decoder& decoder, const at::Tensor& tokens, const at::Tensor& positions) {
  decoder.record("", "tokens", tokens);
  decoder.record("", "positions", positions);
  Hidden hidden{.x = embed(decoder.engine, decoder.embeddings, tokens)};
  decoder.record("", "model.embed_tokens", hidden.x);
  return hidden;
}

LayerResult run_layer(const Decoder& decoder, const Layer& layer, const Hidden& input,
                      const at::Tensor& positions, const Attend& attend, Keep keep) {
  const Projector project(decoder, layer, keep != Keep::kInput);
  LayerSteps steps;
  steps.qkv = project.qkv(input, positions, steps.attention_input);
  const at::Tensor& residual = steps.attention_input.sum;
  const at::Tensor attended =
      project(layer.attention.out, {.x = attend(steps.qkv).flatten(1)}, "self_attn.attention",
              "self_attn.o_proj", steps.attention_output);

  steps.gate_up = project(layer.mlp.gate_up, normed(decoder, {residual, attended}, layer.mlp.gain),
                          "post_attention_layernorm", "mlp.gate_up_proj", steps.mlp_input);
  const RowInput gated{.op = RowOp::kSwiGlu, .x = steps.gate_up};
  if (keep == Keep::kStepsOnly) {
    steps.mlp_output = prepare_rows(layer.mlp.down.engine, {}, gated, {}, /*keep_values=*/true);
    return {.input = residual, .steps = steps};
  }
  const at::Tensor update =
      project(layer.mlp.down, gated, "mlp.swiglu", "mlp.down_proj", steps.mlp_output);
  return {{steps.mlp_input.sum, update}, residual, keep == Keep::kSteps ? steps : LayerSteps{}};
}

QkvInput project_qkv(const Decoder& decoder, const Layer& layer, const Hidden& input,
                     const at::Tensor& positions) {
  Prepared unused;
  return Projector(decoder, layer, false).qkv(input, positions, unused);
}

Prepared final_norm(const Decoder& decoder, const Hidden& input) {
  return prepare_input(decoder.head, normed(decoder, input, decoder.final_gain), true);
}

}  // namespace minite
