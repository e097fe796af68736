// One autograd node for each block of the model.
#pragma once

#include <functional>

#include "model/gradients.h"
#include "model/store.h"

namespace minite {

// From the gradient of a block's output to that of its input, which the embeddings do not have.
using BlockBackward = std::function<at::Tensor(const at::Tensor&, BlockGradients&)>;

// Whether autograd would record a block with this input, which may be undefined, and these masters.
bool needs_gradient(const at::Tensor& input, const std::vector<at::Tensor>& masters);

// Returns `output` with a node that runs `backward`, and frees it afterwards as autograd frees
// saved tensors.
at::Tensor attach_backward(const c10::intrusive_ptr<PackedStore>& store, int64_t block,
                           const at::Tensor& input, const std::vector<at::Tensor>& masters,
                           const at::Tensor& output, BlockBackward backward);

}  // namespace minite
