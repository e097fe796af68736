// The learner's forward pass: the log-probs of given responses, with gradients.
//
// Callers run it a block at a time, and pass each block's masters. The forward pass reads only the
// packed store; the masters are where the gradients go.
#pragma once

#include <memory>

#include "model/layer.h"
#include "model/row_layout.h"
#include "model/store.h"

namespace minite {

class ScoringPass : public torch::CustomClassHolder {
 public:
  using Masters = std::vector<at::Tensor>;

  // Temperature 0 scores at 1, as the sampler does. Under Keep::kInput a layer still keeps its
  // attention's output, if the store has memory to spare.
  ScoringPass(c10::intrusive_ptr<PackedStore> store, const TokenLists& prompts,
              const TokenLists& responses, double temperature, Keep keep);

  // The number of response tokens. If it is 0, there is nothing to run.
  [[nodiscard]] int64_t num_scored() const;

  // For a mixture of experts. Choices are int32 [sparse layers, tokens, top_k], for the tokens of
  // RowLayout::token_rows. Call replay() before the layers run, and choices() after: it gives the
  // routers' own.
  void replay(const at::Tensor& choices);
  [[nodiscard]] at::Tensor choices() const;
  // For the scored tokens alone: the routers' own choices, and the replayed ones if any.
  [[nodiscard]] std::tuple<at::Tensor, std::optional<at::Tensor>> scored_choices() const;

  // In autograd, `x` stands for the whole residual stream, and `addend` is a constant.
  [[nodiscard]] at::Tensor embed(const Masters& masters) const;
  [[nodiscard]] Hidden layer(int64_t index, const Hidden& input, const Masters& masters);
  // Log-probs and entropies of all response tokens, in order. With `entropy_gradient` the two are
  // the rows of one tensor, which is alone in the result; without, entropies have no gradient.
  [[nodiscard]] std::vector<at::Tensor> head(const Hidden& input, const Masters& masters,
                                             bool entropy_gradient) const;
  // In place of head(): its BF16 input, after the final norm, with a gradient.
  [[nodiscard]] at::Tensor states(const Hidden& input, const Masters& masters) const;
  // In place of head(): the whole BF16 logits behind each response token, without a gradient.
  [[nodiscard]] at::Tensor logits(const Hidden& input) const;

 private:
  struct Batch;

  [[nodiscard]] at::Tensor choices_at(const at::Tensor& rows) const;
  void check_stream(const Hidden& input) const;
  // Checks a block's arguments, and says whether it must record a backward pass.
  [[nodiscard]] bool enter(int64_t block, const Hidden& input, const Masters& masters) const;

  c10::intrusive_ptr<PackedStore> store_;
  std::shared_ptr<Batch> batch_;
  std::vector<at::Tensor> choices_;  // for each sparse layer so far, [rows, top_k]
  Keep keep_;
};

}  // namespace minite
