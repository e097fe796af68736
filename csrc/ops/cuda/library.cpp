// What the CUDA library hands to the core as it loads: back ends, the stream and graphs.
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <map>

#include "ops/runtime/engine.h"
#include "ops/runtime/graphs.h"

namespace minite {
namespace {

void wait_for(c10::cuda::CUDAStream waiter, c10::cuda::CUDAStream stream) {
  c10::Event event(c10::kCUDA);  // torch 2.9 has no c10::cuda::CUDAEvent
  event.record(stream);
  event.block(waiter);
}

// The default stream cannot be captured. All sets use one other stream, because torch keeps cached
// memory and a cuBLAS workspace for each stream that it has seen.
c10::cuda::CUDAStream capture_stream(c10::DeviceIndex device) {
  thread_local std::map<c10::DeviceIndex, c10::cuda::CUDAStream> streams;
  return streams.try_emplace(device, c10::cuda::getStreamFromPool(false, device)).first->second;
}

class CudaGraphSet final : public GraphSet {
 public:
  explicit CudaGraphSet(c10::DeviceIndex device) : device_(device) {}

  void run(int64_t key, const std::function<void()>& launch) override {
    if (const auto found = graphs_.find(key); found != graphs_.end()) {
      found->second->replay();
      return;
    }
    const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(device_);
    const c10::cuda::CUDAStream side = capture_stream(device_);
    const c10::cuda::CUDAStreamGuard guard(side);
    // This call's work is done eagerly, which also loads the kernels and makes the workspaces that
    // a capture cannot. The capture that follows runs nothing.
    wait_for(side, current);
    launch();
    wait_for(current, side);
    try {
      graphs_.emplace(key, capture(launch));
    } catch (const c10::OutOfMemoryError&) {
      // In a capture torch cannot free what it has cached, such as the pools of dropped graphs.
      c10::cuda::CUDACachingAllocator::emptyCache();
      graphs_.emplace(key, capture(launch));
    }
  }

 private:
  std::unique_ptr<at::cuda::CUDAGraph> capture(const std::function<void()>& launch) {
    // Torch retires a pool with its last graph, so the first graph makes it.
    const at::cuda::MempoolId_t pool =
        graphs_.empty() ? at::cuda::MempoolId_t{0, 0} : graphs_.begin()->second->pool();
    auto graph = std::make_unique<at::cuda::CUDAGraph>();
    graph->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
    try {
      launch();
    } catch (...) {
      graph->capture_end();  // or the stream would refuse all later work
      throw;
    }
    graph->capture_end();
    return graph;
  }

  c10::DeviceIndex device_;
  std::map<int64_t, std::unique_ptr<at::cuda::CUDAGraph>> graphs_;
};

[[maybe_unused]] const bool kRegistered = [] {
  register_cuda_backends({&hopper_backend(), &blackwell_backend(), &tensor_core_backend()},
                         [](c10::DeviceIndex device) -> Stream {
                           return c10::cuda::getCurrentCUDAStream(device).stream();
                         });
  register_cuda_graphs([](c10::DeviceIndex device) -> std::unique_ptr<GraphSet> {
    return std::make_unique<CudaGraphSet>(device);
  });
  return true;
}();

}  // namespace
}  // namespace minite
