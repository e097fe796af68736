// Between tensors and the kernels' pointers.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <span>
#include <string_view>

#include "format/scalar.h"

namespace minite {

// The data of a contiguous tensor, or null for an undefined one.
template <typename T>
T* pointer(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

// Holds while our code runs: on the tensors' device, with no autograd recording and no autocast.
class OpScope {
 public:
  explicit OpScope(c10::Device device) : device_(device) {}

 private:
  c10::DeviceGuard device_;
  c10::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

at::Tensor allocate(at::IntArrayRef shape, at::ScalarType type, c10::Device device);
at::Tensor allocate_zeros(at::IntArrayRef shape, at::ScalarType type, c10::Device device);

// An int32 copy on the device. It does not wait for the device.
at::Tensor upload(std::span<const int32_t> values, c10::Device device);

// The tensor itself if kernels can read it, or else a contiguous, aligned copy.
at::Tensor dense(const at::Tensor& tensor);

inline constexpr int64_t kAnySize = -1;

// Checks the arguments of one operation. Each failure is a ValueError that names both.
class Checker {
 public:
  Checker(std::string_view op, c10::Device device) : op_(op), device_(device) {}

  // Returns the tensor in a form that kernels take; an output must have that form already.
  at::Tensor input(std::string_view name, const at::Tensor& tensor, at::ScalarType type,
                   at::IntArrayRef shape) const;
  void output(std::string_view name, const at::Tensor& tensor, at::ScalarType type,
              at::IntArrayRef shape) const;
  // Undefined if absent.
  at::Tensor optional(std::string_view name, const std::optional<at::Tensor>& tensor,
                      at::ScalarType type, at::IntArrayRef shape) const;
  // Needs low <= value < high throughout. It waits for the device.
  void range(std::string_view name, const at::Tensor& tensor, int64_t low, int64_t high) const;
  void whole_blocks(std::string_view name, int64_t size) const;
  // Device, type and shape alone.
  void form(std::string_view name, const at::Tensor& tensor, at::ScalarType type,
            at::IntArrayRef shape) const;

 private:
  std::string_view op_;
  c10::Device device_;
};

}  // namespace minite
