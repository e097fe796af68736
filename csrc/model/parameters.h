// Which checkpoint tensors make up a Decoder, under Hugging Face's names and shapes.
#pragma once

#include <string>
#include <vector>

#include "model/decoder.h"

namespace minite {

struct ParameterSpec {
  std::string name;
  std::vector<int64_t> shape;
};

// Parameters that are stacked by rows into one weight of a Decoder: a linear layer or a BF16
// tensor.
struct Slot {
  std::vector<ParameterSpec> parts;
  Linear* linear = nullptr;
  at::Tensor tensor;
  bool borrowed = false;  // another slot packs it, as with a tied head
};

// What one autograd node covers. Block 0 is the embeddings, then come the layers, then the head.
using Block = std::vector<Slot>;

// Allocates the weights that `decoder.config` calls for. The slots point into `decoder`.
std::vector<Block> allocate_weights(Decoder& decoder, const Recipe& recipe, Copies copies);

// A block's masters on the way into a backward pass, and their gradients on the way out.
class BlockGradients {
 public:
  BlockGradients(const Block& block, std::span<const at::Tensor> masters);

  [[nodiscard]] std::span<const at::Tensor> masters_of(const Linear& linear) const;
  // Both ignore an undefined gradient.
  void set(const at::Tensor& weight, const at::Tensor& gradient);
  void set(const Linear& linear, const LinearGradients& gradients);
  // One FP32 gradient for each master.
  [[nodiscard]] const std::vector<at::Tensor>& all() const { return gradients_; }

 private:
  struct Place {
    size_t first;
    size_t count;
  };

  [[nodiscard]] Place find(const at::Tensor& weight) const;

  const Block& block_;
  std::span<const at::Tensor> masters_;
  std::vector<at::Tensor> gradients_;
};

}  // namespace minite
