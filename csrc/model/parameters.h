// Which checkpoint tensors make up a Decoder, under Hugging Face's names and shapes.
#pragma once

#include <string>
#include <vector>

#include "model/decoder.h"
#include "ops/linear/low_rank.h"

namespace minite {

struct ParameterSpec {
  std::string name;
  std::vector<int64_t> shape;

  // "model.norm" for "model.norm.weight". The fused weight of experts has no such ending.
  [[nodiscard]] std::string layer_name() const {
    return shape.size() == 3 ? name : name.substr(0, name.rfind('.'));
  }
};

// Parameters that are stacked by rows into one weight of a Decoder: a linear layer or a BF16
// tensor.
struct Slot {
  std::vector<ParameterSpec> parts;
  Linear* linear = nullptr;
  at::Tensor* tensor = nullptr;
  bool borrowed = false;  // another slot packs it, as with a tied head
  bool offset = false;    // `tensor` is 1 + the parameter
  // With adapters: A and B for each part in turn. They follow the parts among a block's parameters.
  std::vector<ParameterSpec> factors{};
  float adapter_scale = 1;

  [[nodiscard]] const at::Tensor& weight() const {
    return linear != nullptr ? linear->weight : *tensor;
  }
  // Of all parts together.
  [[nodiscard]] std::vector<int64_t> shape() const;
  // From tensors in the order of `factors`.
  [[nodiscard]] std::vector<Adapter> adapters(std::span<const at::Tensor> tensors) const;
};

// What one autograd node covers. Block 0 is the embeddings, then come the layers, then the head.
using Block = std::vector<Slot>;

// The one account of a model's weights and their shapes: the slots that `decoder.config` calls for,
// pointing into `decoder`. Each linear layer gets its policy, and nothing is allocated.
std::vector<Block> lay_out_weights(Decoder& decoder, const Recipe& recipe);

// Picks the back ends, and allocates what lay_out_weights gave.
void allocate_weights(Decoder& decoder, const std::vector<Block>& blocks, const Recipe& recipe,
                      Copies copies, c10::Device device);

}  // namespace minite
