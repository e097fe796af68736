#include "ops/runtime/graphs.h"

namespace minite {
namespace {

GraphSetFactory cuda_factory = nullptr;

}  // namespace

void register_cuda_graphs(GraphSetFactory factory) { cuda_factory = factory; }

std::unique_ptr<GraphSet> make_graph_set(c10::Device device) {
  return device.is_cuda() && cuda_factory != nullptr ? cuda_factory(device.index()) : nullptr;
}

}  // namespace minite
