// The learner's forward pass: the log-probs of given responses, with gradients.
//
// Callers run it a block at a time, and pass each block's masters. The forward pass reads only the
// packed store; the masters are where the gradients go.
#pragma once

#include <memory>

#include "model/layer.h"
#include "model/packing.h"
#include "model/store.h"

namespace minite {

class ScoringPass : public torch::CustomClassHolder {
 public:
  using Masters = std::vector<at::Tensor>;

  // Temperature 0 scores at 1, as the sampler does. With `recompute`, a layer keeps only its input.
  ScoringPass(c10::intrusive_ptr<PackedStore> store, const TokenLists& prompts,
              const TokenLists& responses, double temperature, bool recompute);

  // The number of response tokens. If it is 0, there is nothing to run.
  [[nodiscard]] int64_t num_scored() const;

  // In autograd, `x` stands for the whole residual stream, and `addend` is a constant.
  [[nodiscard]] at::Tensor embed(const Masters& masters) const;
  [[nodiscard]] Hidden layer(int64_t index, const Hidden& input, const Masters& masters) const;
  // Log-probs and entropies of all response tokens, in order. Entropies have no gradient.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> head(const Hidden& input,
                                                       const Masters& masters) const;
  // In place of head(): the whole BF16 logits behind each response token, without a gradient.
  [[nodiscard]] at::Tensor logits(const Hidden& input) const;

 private:
  struct Batch;

  void check_stream(const Hidden& input) const;
  // Checks a block's arguments, and says whether it must record a backward pass.
  [[nodiscard]] bool enter(int64_t block, const Hidden& input, const Masters& masters) const;

  c10::intrusive_ptr<PackedStore> store_;
  std::shared_ptr<const Batch> batch_;
  bool recompute_;
};

}  // namespace minite
