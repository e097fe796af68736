// The decoder layer's backward pass.
#pragma once

#include "model/gradients.h"
#include "model/layer.h"
#include "ops/attention/ragged_sequences.h"

namespace minite {

// What the learner keeps of a layer's forward pass.
struct SavedLayer {
  LayerSteps steps{};
  Heads heads{};
  Attended attended{};
};

// From the gradient of the residual stream after the layer to the one before it. It frees each
// step of `saved` once it has used it.
at::Tensor layer_backward(const Decoder& decoder, const Layer& layer,
                          const RaggedSequences& sequences, SavedLayer saved,
                          const at::Tensor& grad_output, BlockGradients& gradients);

}  // namespace minite
