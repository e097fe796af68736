// Where a block's backward pass puts the gradients of its masters.
#pragma once

#include "model/parameters.h"
#include "ops/linear/linear_backward.h"

namespace minite {

// Each slot has one FP32 buffer, of which its parts' gradients are views. With `in_place`, a slot
// whose masters already have such views as their `.grad` adds to those, so that gradient
// accumulation needs no second buffer and no extra pass.
class BlockGradients {
 public:
  BlockGradients(const Block& block, std::span<const at::Tensor> masters, bool in_place);

  // The buffer to add the gradient of one of the block's BF16 tensors to. Undefined if that is.
  at::Tensor buffer_for(const at::Tensor& weight);
  [[nodiscard]] bool wants(const at::Tensor& weight) const;

  // Adds up the gradients of a layer's weight or adapters and its bias, and returns its input's.
  at::Tensor through(const Linear& linear, const Prepared& input, const at::Tensor& grad_output,
                     const at::Tensor& grad_amax = {});

  // One for each master; undefined if it needs none, or was added to in place.
  [[nodiscard]] std::vector<at::Tensor> for_autograd() const;

 private:
  struct Entry {
    const Slot* slot;
    std::span<const at::Tensor> masters;
    at::Tensor buffer;
    bool in_place;
    std::span<const at::Tensor> factors;
    std::vector<at::Tensor> factor_gradients;
  };

  [[nodiscard]] size_t index_of(const at::Tensor& weight) const;

  std::vector<Entry> entries_;
};

}  // namespace minite
