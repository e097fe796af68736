#include "model/layer.h"

#include "ops/rows/tokens.h"

namespace minite {
namespace {

RowInput normed(const Hidden& input, const at::Tensor& gain, float epsilon) {
  return {RowOp::kNorm, input.x, input.addend, gain, epsilon};
}

// Runs a layer's linear steps, and records them for a trace or a backward pass.
class Projector {
 public:
  Projector(const Decoder& decoder, const Layer& layer, Keep keep)
      : decoder_(decoder), layer_(layer), keep_(keeps_all_steps(keep)) {}

  at::Tensor operator()(const Linear& linear, const RowInput& input, const char* input_name,
                        const char* output_name, Prepared& kept) const {
    return finish(linear, prepare(linear, input, input_name), output_name, kept);
  }

  // The backward pass makes SwiGLU's values again, which spares a sixth of a layer's memory.
  at::Tensor down(const RowInput& gated, Prepared& kept) const {
    const Linear& linear = layer_.mlp.down;
    const bool keeps_values = keep_ && gated.op != RowOp::kSwiGlu;
    const Prepared prepared =
        prepare_input(linear, gated, keeps_values || decoder_.trace != nullptr);
    record("mlp.swiglu", prepared.values);
    at::Tensor output = finish(linear, prepared, "mlp.down_proj", kept);
    if (keep_ && !keeps_values) kept = {.multipliers = prepared.multipliers, .gate_up = gated.x};
    return output;
  }

  // The experts' outputs, in rows sorted by expert. Each token is quantised once for all of them.
  at::Tensor experts(const RowInput& input, const at::Tensor& replayed, LayerResult& result) {
    const MlpBlock& mlp = layer_.mlp;
    LayerSteps& steps = result.steps;
    Prepared tokens = prepare(mlp.gate_up, input, layer_.config.mlp_norm(), true);
    steps.router_logits = multiply(mlp.router, {.rows = tokens.rows, .data = tokens.values});
    const auto choose = [&](const at::Tensor& given) {
      return route(decoder_.engine, decoder_.config.router, steps.router_logits, given);
    };
    steps.routing = choose(replayed);
    result.experts = replayed.defined() ? choose({}).experts : steps.routing.experts;
    decoder_.record(layer_.name, "mlp.gate", steps.router_logits);
    decoder_.record(layer_.name, "mlp.routing", steps.routing.experts);

    tokens.groups = steps.routing.groups;
    by_token_ = steps.routing.rows;
    steps.gate_up = finish(mlp.gate_up, tokens, "mlp.experts.gate_up_proj", steps.mlp_input);
    Prepared gated =
        prepare(mlp.down, {.op = layer_.config.gate, .x = steps.gate_up}, "mlp.experts.swiglu");
    gated.groups.offsets = tokens.groups.offsets;
    return finish(mlp.down, gated, "mlp.experts.down_proj", steps.mlp_output);
  }

  QkvInput qkv(const Hidden& input, const at::Tensor& positions, Prepared& kept) const {
    const AttentionBlock& block = layer_.attention;
    return {.shape = decoder_.config.attention_of(layer_.config),
            .qkv = (*this)(block.qkv, normed(input, block.gain, layer_.config.epsilon),
                           "input_layernorm", "self_attn.qkv_proj", kept),
            .positions = positions,
            .rope = layer_.config.rope,
            .q_gain = block.q_gain,
            .k_gain = block.k_gain,
            .epsilon = layer_.config.epsilon};
  }

  // What a block adds to the residual stream: `branch`, through its post-norm if it has one.
  at::Tensor addend(const at::Tensor& branch, const at::Tensor& gain, const char* name,
                    at::Tensor& kept) const {
    if (!gain.defined()) return branch;
    kept = branch;
    const RowInput input = normed({.x = branch}, gain, layer_.config.epsilon);
    at::Tensor values = prepare_rows(decoder_.engine, {}, input, {}, true).values;
    decoder_.record(layer_.name, name, values);
    return values;
  }

 private:
  Prepared prepare(const Linear& linear, const RowInput& input, const char* name,
                   bool needs_values = false) const {
    Prepared prepared =
        prepare_input(linear, input, needs_values || keep_ || decoder_.trace != nullptr);
    record(name, prepared.values);
    return prepared;
  }

  at::Tensor finish(const Linear& linear, const Prepared& prepared, const char* name,
                    Prepared& kept) const {
    kept = keep_ ? prepared : Prepared{.sum = prepared.sum, .multipliers = prepared.multipliers};
    kept.data.reset();
    at::Tensor output = multiply(linear, prepared);
    record(name, output);
    return output;
  }

  // A trace has one row for each token, so a token's experts stand side by side in it.
  void record(const char* name, const at::Tensor& rows) const {
    if (decoder_.trace == nullptr) return;
    decoder_.record(layer_.name, name,
                    by_token_.defined()
                        ? rows.index_select(0, by_token_.flatten()).view({by_token_.size(0), -1})
                        : rows);
  }

  const Decoder& decoder_;
  const Layer& layer_;
  bool keep_;
  at::Tensor by_token_;  // Routing::rows, once steps have a row for each choice of an expert
};

LayerSteps few_of(const LayerSteps& steps, Keep keep) {
  // These are small, and spare an FP8 backward pass a search for the amax of the widest input.
  LayerSteps few{.mlp_output = {.multipliers = steps.mlp_output.multipliers}};
  if (keep == Keep::kAttention) {
    few.attention_output.multipliers = steps.attention_output.multipliers;
    few.attention_branch = steps.attention_branch;
    few.mlp_input.sum = steps.mlp_input.sum;
  }
  return few;
}

}  // namespace

Hidden embed_tokens(const Decoder& decoder, const at::Tensor& tokens, const at::Tensor& positions) {
  decoder.record("", "tokens", tokens);
  decoder.record("", "positions", positions);
  Hidden hidden{.x = embed(decoder.engine, decoder.embeddings, tokens)};
  if (decoder.config.embedding_scale != 1) hidden.x.mul_(decoder.config.embedding_scale);
  decoder.record("", "model.embed_tokens", hidden.x);
  return hidden;
}

LayerResult run_layer(const Decoder& decoder, const Layer& layer, const Hidden& input,
                      const at::Tensor& positions, const Attend& attend, Keep keep,
                      const at::Tensor& replayed, const LayerSteps& earlier) {
  Projector project(decoder, layer, keep);
  LayerResult result{.steps = earlier};
  LayerSteps& steps = result.steps;
  steps.qkv = project.qkv(input, positions, steps.attention_input);
  result.input = steps.attention_input.sum;
  const at::Tensor attended = attend(steps.qkv).flatten(1);
  Hidden stream{.x = earlier.mlp_input.sum};
  if (!stream.x.defined()) {
    const at::Tensor branch = project(layer.attention.out, {.x = attended}, "self_attn.attention",
                                      "self_attn.o_proj", steps.attention_output);
    stream = {result.input, project.addend(branch, layer.attention.post_gain,
                                           "post_attention_layernorm", steps.attention_branch)};
  }
  steps.attention_output.values = attended;

  const MlpBlock& mlp = layer.mlp;
  const RowInput mlp_input = normed(stream, mlp.gain, layer.config.epsilon);
  // The backward pass needs the MLP's output only for a post-norm.
  const bool stops_early = keep == Keep::kStepsOnly && !layer.config.post_norms;
  if (mlp.sparse()) {
    steps.expert_outputs = project.experts(mlp_input, replayed, result);
    if (stops_early) return result;
    result.output.addend =
        combine(decoder.engine, steps.expert_outputs, steps.routing.rows, steps.routing.weights);
    decoder.record(layer.name, "mlp.experts", result.output.addend);
  } else {
    steps.gate_up = project(mlp.gate_up, mlp_input, layer.config.mlp_norm(), "mlp.gate_up_proj",
                            steps.mlp_input);
    const RowInput gated{.op = layer.config.gate, .x = steps.gate_up};
    if (stops_early && gated.op == RowOp::kSwiGlu) {
      steps.mlp_output.gate_up = steps.gate_up;
      return result;
    }
    result.output.addend = project.down(gated, steps.mlp_output);
  }
  result.output.addend = project.addend(result.output.addend, mlp.post_gain,
                                        "post_feedforward_layernorm", steps.mlp_branch);
  result.output.x = steps.mlp_input.sum;
  if (!keeps_all_steps(keep)) steps = few_of(steps, keep);
  return result;
}

QkvInput project_qkv(const Decoder& decoder, const Layer& layer, const Hidden& input,
                     const at::Tensor& positions) {
  Prepared unused;
  return Projector(decoder, layer, Keep::kInput).qkv(input, positions, unused);
}

Prepared final_norm(const Decoder& decoder, const Hidden& input) {
  return prepare_input(decoder.head,
                       normed(input, decoder.final_gain, decoder.config.final_epsilon), true);
}

}  // namespace minite
