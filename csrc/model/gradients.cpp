#include "model/gradients.h"

#include <torch/csrc/autograd/variable.h>

#include <algorithm>

namespace minite {
namespace {

// Hooks expect to see each gradient as it arrives.
bool takes_plain_additions(const at::Tensor& master) {
  namespace autograd = torch::autograd::impl;
  if (!master.is_leaf() || !master.requires_grad() || !master.grad().defined()) return false;
  const at::Tensor& grad = master.grad();
  return autograd::hooks(master).empty() && !autograd::post_acc_grad_hooks(master) &&
         grad.layout() == at::kStrided && grad.scalar_type() == at::kFloat &&
         !grad.requires_grad() && grad.is_contiguous();
}

// The masters' gradients as one tensor, if they lie side by side.
at::Tensor existing_buffer(std::span<const at::Tensor> masters) {
  if (!std::ranges::all_of(masters, takes_plain_additions)) return {};
  const at::Tensor& first = masters.front().grad();
  if (first.storage_offset() != 0) return {};
  int64_t count = 0;
  for (const at::Tensor& master : masters) {
    if (!master.grad().is_alias_of(first) || master.grad().storage_offset() != count) return {};
    count += master.numel();
  }
  std::vector<int64_t> shape = first.sizes().vec();
  shape[0] = -1;
  return first.as_strided({count}, {1}).view(shape);
}

}  // namespace

BlockGradients::BlockGradients(const Block& block, std::span<const at::Tensor> masters,
                               bool in_place) {
  for (const Slot& slot : block) {
    const std::span<const at::Tensor> parts = masters.first(slot.parts.size());
    const auto factors = masters.subspan(parts.size(), slot.factors.size());
    masters = masters.subspan(parts.size() + factors.size());
    const at::Tensor buffer = in_place ? existing_buffer(parts) : at::Tensor();
    entries_.push_back(
        {&slot, parts, buffer, buffer.defined(), factors, std::vector<at::Tensor>(factors.size())});
  }
}

size_t BlockGradients::index_of(const at::Tensor& weight) const {
  const auto found = std::ranges::find_if(
      entries_, [&](const Entry& entry) { return entry.slot->weight().is_same(weight); });
  TORCH_INTERNAL_ASSERT(found != entries_.end());
  return found - entries_.begin();
}

at::Tensor BlockGradients::buffer_for(const at::Tensor& weight) {
  if (!weight.defined()) return {};
  at::Tensor& buffer = entries_[index_of(weight)].buffer;
  if (!buffer.defined()) buffer = allocate_zeros(weight.sizes(), at::kFloat, weight.device());
  return buffer;
}

bool BlockGradients::wants(const at::Tensor& weight) const {
  return weight.defined() &&
         std::ranges::any_of(entries_[index_of(weight)].masters,
                             [](const at::Tensor& master) { return master.requires_grad(); });
}

at::Tensor BlockGradients::through(const Linear& linear, const Prepared& input,
                                   const at::Tensor& grad_output, const at::Tensor& grad_amax) {
  if (wants(linear.bias)) buffer_for(linear.bias).add_(grad_output.sum(0, false, at::kFloat));
  Entry& entry = entries_[index_of(linear.weight)];
  const LinearBackwardInput given{.values = input.values,
                                  .gate_up = input.gate_up,
                                  .multipliers = input.multipliers,
                                  .groups = input.groups,
                                  .grad_output = grad_output,
                                  .grad_amax = grad_amax,
                                  .masters = entry.masters,
                                  .wants_weight = wants(linear.weight),
                                  .grad_weight = entry.buffer};
  if (!entry.factors.empty()) {
    TORCH_CHECK_VALUE(!given.wants_weight, entry.slot->parts.front().layer_name(),
                      " has an adapter, so its own weight must stay frozen");
    AdapterGradients adapted = adapter_backward(linear, given, entry.slot->adapters(entry.factors));
    entry.factor_gradients = std::move(adapted.factors);
    return adapted.input;
  }
  const LinearGradients gradients = linear_backward(linear, given);
  entry.buffer = gradients.weight;
  return gradients.input;
}

std::vector<at::Tensor> BlockGradients::for_autograd() const {
  std::vector<at::Tensor> gradients;
  for (const Entry& entry : entries_) {
    int64_t row = 0;
    for (const at::Tensor& master : entry.masters) {
      const bool passed = entry.buffer.defined() && !entry.in_place && master.requires_grad();
      gradients.push_back(passed ? entry.buffer.narrow(0, row, master.size(0)) : at::Tensor());
      row += master.size(0);
    }
    gradients.insert(gradients.end(), entry.factor_gradients.begin(), entry.factor_gradients.end());
  }
  return gradients;
}

}  // namespace minite
