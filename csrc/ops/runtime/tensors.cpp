#include "ops/runtime/tensors.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "format/nvfp4.h"

namespace minite {
namespace {

bool kernel_ready(const at::Tensor& tensor) {
  constexpr uintptr_t kAlignment = 64;
  return tensor.is_contiguous() &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment == 0;
}

std::string spell_shape(at::IntArrayRef shape) {
  std::string text;
  for (const int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

}  // namespace

at::Tensor allocate(at::IntArrayRef shape, at::ScalarType type, c10::Device device) {
  return at::empty(shape, at::dtype(type).device(device));
}

at::Tensor allocate_zeros(at::IntArrayRef shape, at::ScalarType type, c10::Device device) {
  return allocate(shape, type, device).zero_();
}

at::Tensor upload(std::span<const int32_t> values, c10::Device device) {
  const at::Tensor host =
      at::empty({std::ssize(values)}, at::dtype(at::kInt).pinned_memory(device.is_cuda()));
  std::ranges::copy(values, pointer<int32_t>(host));
  return host.to(device, at::kInt, /*non_blocking=*/true);
}

at::Tensor dense(const at::Tensor& tensor) {
  return kernel_ready(tensor) ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

void Checker::form(std::string_view name, const at::Tensor& tensor, at::ScalarType type,
                   at::IntArrayRef shape) const {
  TORCH_CHECK_VALUE(tensor.device() == device_, op_, ": ", name, " must be on ", device_, ", got ",
                    tensor.device());
  TORCH_CHECK_VALUE(tensor.scalar_type() == type, op_, ": ", name, " must be ", type, ", got ",
                    tensor.scalar_type());
  const auto fits = [](int64_t wanted, int64_t got) { return wanted == kAnySize || wanted == got; };
  TORCH_CHECK_VALUE(std::ranges::equal(shape, tensor.sizes(), fits), op_, ": ", name,
                    " must have shape ", spell_shape(shape), ", got ", tensor.sizes());
}

at::Tensor Checker::input(std::string_view name, const at::Tensor& tensor, at::ScalarType type,
                          at::IntArrayRef shape) const {
  form(name, tensor, type, shape);
  return dense(tensor);
}

void Checker::output(std::string_view name, const at::Tensor& tensor, at::ScalarType type,
                     at::IntArrayRef shape) const {
  form(name, tensor, type, shape);
  TORCH_CHECK_VALUE(kernel_ready(tensor), op_, ": ", name,
                    " is written in place, so it must be contiguous and aligned to 64 bytes");
}

at::Tensor Checker::optional(std::string_view name, const std::optional<at::Tensor>& tensor,
                             at::ScalarType type, at::IntArrayRef shape) const {
  return tensor && tensor->defined() ? input(name, *tensor, type, shape) : at::Tensor();
}

void Checker::range(std::string_view name, const at::Tensor& tensor, int64_t low,
                    int64_t high) const {
  if (tensor.numel() == 0) return;
  const int64_t least = tensor.min().item<int64_t>();
  const int64_t most = tensor.max().item<int64_t>();
  TORCH_CHECK_VALUE(low <= least && most < high, op_, ": ", name, " must be from ", low, " to ",
                    high - 1, ", got ", least < low ? least : most);
}

void Checker::whole_blocks(std::string_view name, int64_t size) const {
  TORCH_CHECK_VALUE(size > 0 && size % kBlockSize == 0, op_, ": ", name,
                    " must be a positive multiple of ", kBlockSize, ", got ", size);
}

}  // namespace minite
