// Working memory for a kernel: aligned to a cache line, and not cleared.
#pragma once

#include <cstdint>
#include <memory>

namespace minite::cpu {

inline constexpr int kCacheLine = 64;

template <typename T>
class Scratch {
 public:
  // It aligns by hand because glibc's aligned allocation bypasses the thread's cache.
  explicit Scratch(int64_t count) : bytes_(new uint8_t[count * sizeof(T) + kCacheLine - 1]) {
    const uintptr_t padding = -reinterpret_cast<uintptr_t>(bytes_.get()) % kCacheLine;
    data_ = reinterpret_cast<T*>(bytes_.get() + padding);
  }

  [[nodiscard]] T* at(int64_t index = 0) const { return data_ + index; }

 private:
  std::unique_ptr<uint8_t[]> bytes_;
  T* data_;
};

}  // namespace minite::cpu
