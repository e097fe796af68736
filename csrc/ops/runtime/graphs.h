// CUDA graphs behind an interface, so that the core library needs no CUDA headers.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace minite {

// Graphs that share one memory pool, and so must not run at the same time.
class GraphSet {
 public:
  GraphSet() = default;
  GraphSet(const GraphSet&) = delete;
  GraphSet& operator=(const GraphSet&) = delete;
  virtual ~GraphSet() = default;

  // Does the work of one call to `launch` on the current stream. A key's first use records the
  // launches and later ones replay them, so all addresses and sizes must stay the same for a key.
  virtual void run(int64_t key, const std::function<void()>& launch) = 0;
};

using GraphSetFactory = std::unique_ptr<GraphSet> (*)(c10::DeviceIndex);

// The CUDA library calls this once, as it loads.
void register_cuda_graphs(GraphSetFactory factory);

// Null if the device has no graphs.
std::unique_ptr<GraphSet> make_graph_set(c10::Device device);

}  // namespace minite
