// Paces the loads that a kernel starts while the kernel before it still runs.
//
// A kernel counts as finished only once the memory system has served all that was asked before its
// end, whoever asked. A burst of early loads would thus delay the very inputs that they wait for.
#pragma once

#include "kernels/cuda/launch.cuh"

namespace minite::cuda {

// The cycles from one turn to the next, when all blocks together load `bytes` in each.
inline int turn_cycles(int64_t bytes) {
  constexpr double kShareOfPeak = 0.7;  // any more, and requests queue up
  static const double peak_bytes_per_cycle = 2.0 * device_attribute(cudaDevAttrMemoryClockRate) *
                                             device_attribute(cudaDevAttrGlobalMemoryBusWidth) / 8 /
                                             device_attribute(cudaDevAttrClockRate);
  return static_cast<int>(bytes / (kShareOfPeak * peak_bytes_per_cycle));
}

__device__ __forceinline__ void wait_cycles(uint32_t cycles) {
  const auto start = static_cast<uint32_t>(clock());
  while (static_cast<uint32_t>(clock()) - start < cycles) {
  }
}

class Pace {
 public:
  // The first turn comes after `delay` cycles, which may be negative.
  __device__ explicit Pace(int delay) : due_(now() + delay) {}

  // Waits for a turn of `cycles`, unless the inputs have `arrived()`.
  template <typename Arrived>
  __device__ __forceinline__ void take_turn(int cycles, Arrived arrived) {
    while (!hurry_ && static_cast<int>(now() - due_) < 0) {
      hurry_ = arrived();
      __nanosleep(40);
    }
    due_ += cycles;
  }

 private:
  static __device__ __forceinline__ uint32_t now() { return static_cast<uint32_t>(clock()); }

  uint32_t due_;
  bool hurry_ = false;
};

}  // namespace minite::cuda
