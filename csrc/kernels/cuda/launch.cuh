// Launching kernels, with programmatic dependent launch where the card has it.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "kernels/gemm_backend.h"

namespace minite::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
  }
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }
inline int compute_major() { return device_attribute(cudaDevAttrComputeCapabilityMajor); }

template <typename A, typename B>
__host__ __device__ constexpr A ceil_div(A a, B b) {
  return (a + static_cast<A>(b) - 1) / static_cast<A>(b);
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  dim3 cluster = 1;
  // The kernel may start while earlier ones still run. It must then call wait_for_inputs() before
  // it reads their output or writes any global memory.
  bool overlap = false;
  // A multiprocessor divides its memory between cache and blocks only while it is idle. With this,
  // a small overlapping kernel keeps room for the large one that is to start beside it.
  bool leaves_room = false;
};

// Lets the next overlapping kernel start its prologue.
__device__ __forceinline__ void release_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <typename... Params, typename... Args>
void launch(const char* name, void (*kernel)(Params...), LaunchShape shape, Stream stream,
            const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  if (shape.shared_bytes > 32 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shape.shared_bytes)),
          name);
  }
  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  if (shape.overlap && compute_major() >= 9) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    if (shape.leaves_room) {
      attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
      attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
    }
  }
  if (shape.cluster.x * shape.cluster.y * shape.cluster.z > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {shape.cluster.x, shape.cluster.y, shape.cluster.z};
  }
  const cudaLaunchConfig_t config{shape.grid,         shape.block,
                                  shape.shared_bytes, static_cast<cudaStream_t>(stream),
                                  attributes,         count};
  check(cudaLaunchKernelEx(&config, kernel, args...), name);
}

}  // namespace minite::cuda
