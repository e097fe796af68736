#include "model/scoring.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "model/block_node.h"
#include "model/head.h"
#include "model/layer_backward.h"

namespace minite {

struct ScoringPass::Batch {
  Batch(const Decoder& model, const RowLayout& layout, float temperature, bool gradients)
      : decoder(model),
        sequences(layout.sequences, layout.num_dense, model.engine.device,
                  gradients ? layout.gradient_path : GradientPath::kNone),
        tokens(upload(layout.tokens, model.engine.device)),
        positions(upload(layout.positions, model.engine.device)),
        scored_rows(upload(layout.scored_rows, model.engine.device)),
        targets{upload(layout.targets, model.engine.device), temperature},
        for_backward(gradients) {
    if (model.config.num_sparse() > 0) {
      token_rows = upload(layout.token_rows, model.engine.device);
    }
  }

  // Fills `saved` as far as `keep` says, and reuses what an earlier run left in it.
  LayerResult run(const Layer& layer, const Hidden& input, Keep keep, SavedLayer& saved) const {
    const Attend attend = [&](const QkvInput& qkv) {
      const Heads heads = rotate(decoder.engine, qkv);
      if (keeps_all_steps(keep)) saved.heads = heads;
      if (!saved.attended.out.defined()) {
        saved.attended = sequences.attend(decoder.engine, qkv.shape, heads);
      }
      return saved.attended.out;
    };
    const at::Tensor experts = replayed.defined() && layer.mlp.sparse()
                                   ? dense(replayed[layer.mlp.sparse_index])
                                   : at::Tensor();
    LayerResult result =
        run_layer(decoder, layer, input, positions, attend, keep, experts, saved.steps);
    saved.steps = std::exchange(result.steps, {});
    return result;
  }

  [[nodiscard]] Hidden scored(const Hidden& all) const {
    return {all.x.index_select(0, scored_rows), all.addend.index_select(0, scored_rows)};
  }

  [[nodiscard]] at::Tensor among_all_rows(const at::Tensor& scored) const {
    return allocate_zeros({tokens.size(0), scored.size(1)}, at::kBFloat16, scored.device())
        .index_copy_(0, scored_rows.to(at::kLong), scored);
  }

  const Decoder& decoder;  // Whoever holds a Batch also holds the store.
  RaggedSequences sequences;
  at::Tensor tokens;
  at::Tensor positions;
  at::Tensor scored_rows;
  Targets targets;
  bool for_backward;
  at::Tensor token_rows;
  at::Tensor replayed;  // int32 [sparse layers, rows, top_k], optional
};

ScoringPass::ScoringPass(c10::intrusive_ptr<PackedStore> store, const TokenLists& prompts,
                         const TokenLists& responses, double temperature, Keep keep)
    : store_(std::move(store)), keep_(keep) {
  TORCH_CHECK_VALUE(temperature >= 0 && std::isfinite(temperature),
                    "temperature must be finite and not negative, got ", temperature);
  const Decoder& decoder = store_->decoder();
  const bool gradients = at::GradMode::is_enabled() && store_->trainable();
  const OpScope scope(decoder.engine.device);
  const auto narrowed = static_cast<float>(temperature);
  batch_ = std::make_shared<Batch>(decoder, lay_out_rows(decoder, prompts, responses),
                                   narrowed == 0 ? 1.0F : narrowed, gradients);
}

int64_t ScoringPass::num_scored() const { return batch_->scored_rows.size(0); }

void ScoringPass::replay(const at::Tensor& choices) {
  const DecoderConfig& config = batch_->decoder.config;
  const c10::Device device = batch_->decoder.engine.device;
  TORCH_CHECK_VALUE(config.num_sparse() > 0, "routes need a model with experts");
  const OpScope scope(device);
  const Checker check("routing replay", device);
  const int64_t layers = config.num_sparse();
  check.form("routes", choices, at::kInt,
             {layers, batch_->token_rows.size(0), config.router.top_k});
  check.range("the experts in routes", choices, 0, config.router.num_experts);
  // A shared prompt takes the routes of its last response. Padding takes the first token's.
  const at::Tensor rows = batch_->token_rows.to(at::kLong);
  const at::Tensor owners =
      allocate_zeros({batch_->tokens.size(0)}, at::kLong, device)
          .scatter_reduce_(0, rows, at::arange(rows.size(0), rows.options()), "amax");
  batch_->replayed = choices.index_select(1, owners);
}

at::Tensor ScoringPass::choices() const { return choices_at(batch_->token_rows); }

std::tuple<at::Tensor, std::optional<at::Tensor>> ScoringPass::scored_choices() const {
  const at::Tensor& rows = batch_->scored_rows;
  if (!batch_->replayed.defined()) return {choices_at(rows), std::nullopt};
  return {choices_at(rows), batch_->replayed.index_select(1, rows)};
}

at::Tensor ScoringPass::choices_at(const at::Tensor& rows) const {
  TORCH_CHECK_VALUE(!choices_.empty(), "no layer of experts has run in this pass");
  const OpScope scope(batch_->decoder.engine.device);
  return at::stack(choices_).index_select(1, rows);
}

void ScoringPass::check_stream(const Hidden& input) const {
  TORCH_CHECK_VALUE(num_scored() > 0, "a pass without response tokens has nothing to run");
  const Checker check("the residual stream", batch_->decoder.engine.device);
  for (const at::Tensor& part : {input.x, input.addend}) {
    if (!part.defined()) continue;
    check.output("each part", part, at::kBFloat16,
                 {batch_->tokens.size(0), batch_->decoder.config.hidden});
  }
}

bool ScoringPass::enter(int64_t block, const Hidden& input, const Masters& masters) const {
  check_stream(input);
  if (batch_->for_backward) store_->check(block, masters);
  return batch_->for_backward && needs_gradient(input.x, masters);
}

at::Tensor ScoringPass::embed(const Masters& masters) const {
  const bool tracked = enter(0, {}, masters);
  const OpScope scope(batch_->decoder.engine.device);
  at::Tensor x = embed_tokens(batch_->decoder, batch_->tokens, batch_->positions).x;
  if (!tracked) return x;
  const auto backward = [batch = batch_](const at::Tensor& grad, BlockGradients& gradients) {
    gradients.buffer_for(batch->decoder.embeddings)
        .index_add_(0, batch->tokens, grad.to(at::kFloat), batch->decoder.config.embedding_scale);
    return at::Tensor();
  };
  return attach_backward(store_, 0, {}, masters, x, backward);
}

Hidden ScoringPass::layer(int64_t index, const Hidden& input, const Masters& masters) {
  const Decoder& decoder = batch_->decoder;
  TORCH_CHECK_VALUE(index >= 0 && index < decoder.config.num_layers(), "the model has no layer ",
                    index);
  const bool tracked = enter(index + 1, input, masters);
  const OpScope scope(decoder.engine.device);
  const Layer& layer = decoder.layers[index];
  SavedLayer saved;
  const LayerResult result = batch_->run(layer, input, tracked ? keep_ : Keep::kInput, saved);
  if (layer.mlp.sparse()) choices_.push_back(result.experts);
  if (!tracked) return result.output;
  // Attention is the dearest step to compute again, for the memory that its output takes.
  if (keep_ == Keep::kInput && !store_->has_spare_memory()) saved.attended = {};

  const auto backward = [batch = batch_, &layer, saved, x = result.input, keep = keep_](
                            const at::Tensor& grad, BlockGradients& gradients) {
    SavedLayer steps = saved;
    if (!keeps_all_steps(keep)) batch->run(layer, {.x = x}, Keep::kStepsOnly, steps);
    return layer_backward(batch->decoder, layer, batch->sequences, std::move(steps), grad,
                          gradients);
  };
  return {attach_backward(store_, index + 1, input.x, masters, result.output.x, backward),
          result.output.addend};
}

std::vector<at::Tensor> ScoringPass::head(const Hidden& input, const Masters& masters,
                                          bool entropy_gradient) const {
  const Decoder& decoder = batch_->decoder;
  const int64_t block = decoder.config.num_layers() + 1;
  const bool tracked = enter(block, input, masters);
  const OpScope scope(decoder.engine.device);
  const HeadResult result = run_head(decoder, batch_->scored(input), batch_->targets, tracked);
  std::vector<at::Tensor> outputs{result.log_probs, result.entropy};
  if (entropy_gradient) outputs = {at::stack(outputs)};
  if (!tracked) return outputs;

  const auto backward = [batch = batch_, result](const at::Tensor& grad,
                                                 BlockGradients& gradients) {
    const HeadGradients given =
        grad.dim() == 2 ? HeadGradients{grad[0], grad[1]} : HeadGradients{grad};
    const at::Tensor grad_scored =
        head_backward(batch->decoder, result, batch->targets, given, gradients);
    return batch->among_all_rows(grad_scored);
  };
  outputs[0] = attach_backward(store_, block, input.x, masters, outputs[0], backward);
  return outputs;
}

at::Tensor ScoringPass::states(const Hidden& input, const Masters& masters) const {
  const Decoder& decoder = batch_->decoder;
  const int64_t block = decoder.config.num_layers() + 1;
  const bool tracked = enter(block, input, masters);
  const OpScope scope(decoder.engine.device);
  const Prepared normed = final_norm(decoder, batch_->scored(input));
  if (!tracked) return normed.values;
  const auto backward = [batch = batch_, normed](const at::Tensor& grad,
                                                 BlockGradients& gradients) {
    return batch->among_all_rows(final_norm_backward(batch->decoder, normed, grad, gradients));
  };
  return attach_backward(store_, block, input.x, masters, normed.values, backward);
}

at::Tensor ScoringPass::logits(const Hidden& input) const {
  check_stream(input);
  const Decoder& decoder = batch_->decoder;
  const OpScope scope(decoder.engine.device);
  return multiply(decoder.head, final_norm(decoder, batch_->scored(input)));
}

}  // namespace minite
