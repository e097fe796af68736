#include "model/block_node.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

namespace minite {
namespace {

namespace autograd = torch::autograd;

int64_t count_writes(const std::vector<at::Tensor>& masters) {
  int64_t writes = 0;
  for (const at::Tensor& master : masters) writes += master._version();
  return writes;
}

class BlockNode final : public autograd::Node {
 public:
  BlockNode(c10::intrusive_ptr<PackedStore> store, int64_t block, std::vector<at::Tensor> masters,
            BlockBackward backward)
      : store_(std::move(store)),
        block_(block),
        masters_(std::move(masters)),
        backward_(std::move(backward)),
        store_version_(store_->version()),
        master_writes_(count_writes(masters_)) {}

  [[nodiscard]] std::string name() const override { return "minite::BlockBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    backward_ = nullptr;
    masters_.clear();
    store_.reset();
  }

 protected:
  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(backward_,
                "this graph's saved tensors are freed: to run its backward pass twice, "
                "pass retain_graph=True");
    TORCH_CHECK(store_->version() == store_version_ && count_writes(masters_) == master_writes_,
                "the weights changed between this forward pass and its backward pass: call "
                "backward() before an optimiser step or a sync");
    if (!grads[0].defined()) return autograd::variable_list(num_outputs());
    const OpScope scope(grads[0].device());
    // torch.autograd.grad and backward(inputs=) pick their nodes, and must leave other `.grad`s be.
    const bool plain_backward = autograd::get_current_graph_task_exec_info()->empty();
    BlockGradients gradients(store_->blocks()[block_], masters_, plain_backward);
    const at::Tensor grad_input = backward_(dense(grads[0]), gradients);
    autograd::variable_list outputs = gradients.for_autograd();
    outputs.push_back(grad_input);
    return outputs;
  }

 private:
  c10::intrusive_ptr<PackedStore> store_;
  int64_t block_;
  std::vector<at::Tensor> masters_;
  BlockBackward backward_;
  int64_t store_version_;
  int64_t master_writes_;
};

// Later releases of torch hold nodes by intrusive pointer. Earlier ones share them, with a deleter
// that is found through its argument, as only they have it.
template <typename Node, typename... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::shared_ptr<Node>(new Node(std::forward<Arguments>(arguments)...),
                                 [](auto* node) { deleteNode(node); });
  }
}

}  // namespace

bool needs_gradient(const at::Tensor& input, const std::vector<at::Tensor>& masters) {
  const auto tracked = [](const at::Tensor& x) { return x.defined() && x.requires_grad(); };
  return at::GradMode::is_enabled() && (tracked(input) || std::ranges::any_of(masters, tracked));
}

at::Tensor attach_backward(const c10::intrusive_ptr<PackedStore>& store, int64_t block,
                           const at::Tensor& input, const std::vector<at::Tensor>& masters,
                           const at::Tensor& output, BlockBackward backward) {
  const auto node = make_node<BlockNode>(store, block, masters, std::move(backward));
  node->set_next_edges(autograd::collect_next_edges(masters, input));
  // A new handle on the data: `backward` may hold the old one, and would then own its own node.
  at::Tensor tracked = output.variable_data();
  autograd::create_gradient_edge(tracked, node);
  return tracked;
}

}  // namespace minite
