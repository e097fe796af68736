// Working memory for a kernel: aligned to a cache line, and not cleared.
#pragma once

#include <cstdint>
#include <new>

namespace minite::cpu {

inline constexpr int kCacheLine = 64;

template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data_, kAlignment); }

  [[nodiscard]] T* at(int64_t index = 0) const { return data_ + index; }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  T* data_;
};

}  // namespace minite::cpu
