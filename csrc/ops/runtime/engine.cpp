#include "ops/runtime/engine.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/Exception.h>

namespace minite {
namespace {

struct CudaRegistry {
  std::vector<const Backend*> backends;
  Stream (*current_stream)(c10::DeviceIndex) = nullptr;
};

CudaRegistry& cuda_registry() {
  static CudaRegistry registry;
  return registry;
}

}  // namespace

Stream Engine::stream() const {
  return device.is_cuda() ? cuda_registry().current_stream(device.index()) : nullptr;
}

void register_cuda_backends(std::vector<const Backend*> backends,
                            Stream (*current_stream)(c10::DeviceIndex)) {
  cuda_registry() = {std::move(backends), current_stream};
}

std::vector<const Backend*> backends_for(c10::Device device) {
  if (device.is_cpu()) return {&cpu_backend(), &reference_backend()};
  TORCH_CHECK_VALUE(device.is_cuda(), "minite runs on cpu and cuda devices, got ", device);
  TORCH_CHECK_VALUE(!cuda_registry().backends.empty(),
                    "this build of minite has no CUDA library: reinstall it with nvcc on the PATH, "
                    "or use device=cpu");
  return cuda_registry().backends;
}

Engine select_engine(std::string_view backend, c10::Device device, LinearFormat format) {
  const std::vector<const Backend*> backends = backends_for(device);
  const c10::DeviceGuard guard(device);  // a refusal depends on the card
  const bool any = backend == "auto" || backend == "vendor";
  std::string names;
  std::string refusals;
  std::string able;
  for (const Backend* candidate : backends) {
    const std::string refusal = candidate->gemm.refusal(format);
    const bool wanted = any || backend == candidate->name;
    if (wanted && refusal.empty()) return {candidate, device, backend == "vendor"};
    if (wanted) refusals += c10::str(" ", candidate->name, ": ", refusal, ".");
    if (refusal.empty() && able.empty()) able = c10::str(" Use backend=", candidate->name, ".");
    names += c10::str(candidate->name, ", ");
  }
  TORCH_CHECK_VALUE(!refusals.empty(), "backend must be one of auto, ", names, "vendor on ", device,
                    ", got '", backend, "'");
  TORCH_CHECK_VALUE(false, "backend=", backend, " cannot run this recipe.", refusals, able);
}

}  // namespace minite
