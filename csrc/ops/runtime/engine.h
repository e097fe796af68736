// The registry of back ends, and the choice among them.
#pragma once

#include <c10/core/Device.h>

#include <string>
#include <string_view>
#include <vector>

#include "kernels/backend.h"

namespace minite {

// A back end on one device.
struct Engine {
  const Backend* kernels = nullptr;
  c10::Device device = c10::kCPU;
  bool vendor = false;  // torch runs the GEMMs and dense attention, free of the zero-gap rules

  [[nodiscard]] std::string name() const { return vendor ? "vendor" : kernels->name; }
  // The device's current stream. Ask at each launch: graph capture changes it.
  [[nodiscard]] Stream stream() const;
};

// The CUDA library calls this once, as it loads. "auto" tries the back ends in the order given.
void register_cuda_backends(std::vector<const Backend*> backends,
                            Stream (*current_stream)(c10::DeviceIndex));

// In the order that "auto" tries them.
std::vector<const Backend*> backends_for(c10::Device device);

// The named back end; for "auto", the device's first that runs `format`. A refusal is a ValueError.
Engine select_engine(std::string_view backend, c10::Device device, LinearFormat format = {});

}  // namespace minite
