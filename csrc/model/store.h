// The packed store: a Decoder that Python fills from its master weights and hands to the sampler.
#pragma once

#include <ATen/core/ivalue.h>

#include <set>

#include "model/parameters.h"

namespace minite {

class PackedStore : public torch::CustomClassHolder {
 public:
  // Allocates on the device of the layers' RoPE tables. Nothing is usable until every block is
  // packed.
  PackedStore(const DecoderConfig& config, const Recipe& recipe, Copies copies, bool spare_memory);

  // Its tensors keep their addresses for the store's lifetime, so captured graphs stay valid.
  // Raises if a block was never packed, or static activation scales were never calibrated.
  [[nodiscard]] const Decoder& decoder() const;
  [[nodiscard]] const Decoder& unchecked_decoder() const { return decoder_; }
  // Rises whenever the forward pass's results may have changed: cached keys and values are stale.
  [[nodiscard]] int64_t version() const { return version_; }

  [[nodiscard]] const std::vector<Block>& blocks() const { return blocks_; }
  [[nodiscard]] bool trainable() const { return copies_ != Copies::kNone; }
  // Whether the learner may trade memory for time.
  [[nodiscard]] bool has_spare_memory() const { return spare_memory_; }

  // Checks a block's parameters, given in the order of its slots.
  void check(int64_t block, std::span<const at::Tensor> parameters) const;
  // `feedback` has the table of each slot that rounds by one, under its first parameter's name.
  void pack(int64_t block, std::span<const at::Tensor> parameters,
            const c10::Dict<std::string, at::Tensor>& feedback);
  // Fills a block of a store without backward copies. `ready` holds, under the name of its first
  // parameter, each quantised layer's codes, block scales and row multipliers in the standard
  // layout. `plain` holds all other parameters.
  void load(int64_t block, const c10::Dict<std::string, at::Tensor>& plain,
            const c10::Dict<std::string, std::vector<at::Tensor>>& ready);

  // While on, forward passes raise the static activation scales, which start again from zero.
  void set_calibrating(bool calibrating);
  // Sets the static activation scale of the fused layer that holds `layer_name`.
  void set_input_amax(const std::string& layer_name, double amax);

  // While on, forward passes record their steps, and backward passes the gradient of each GEMM's
  // input, under that step's name and ".gradient". Captured graphs do not. It returns and drops
  // what was recorded so far.
  Trace set_tracing(bool tracing);

  // A linear layer by its checkpoint name, as rows of the fused layer that holds it. Experts
  // count as one matrix, one after another.
  struct LinearRows {
    const Linear& linear;
    int64_t first;
    int64_t count;
  };
  [[nodiscard]] LinearRows find_linear(const std::string& layer_name) const;

 private:
  Decoder decoder_;
  std::vector<Block> blocks_;
  std::vector<bool> packed_;
  Copies copies_;
  bool spare_memory_;
  std::set<const Linear*> uncalibrated_;
  int64_t version_ = 0;
  Trace trace_;
};

// Registers torch.classes.minite.PackedStore, once. Call it before binding anything that takes a
// c10::intrusive_ptr<PackedStore>: the order of static initialisers is not defined.
void register_store_class();

}  // namespace minite
