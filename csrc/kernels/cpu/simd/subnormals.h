// While it lives, this thread's floating-point unit treats subnormal numbers as zero.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace minite::cpu {

class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(read_mode()) { write_mode(saved_ | kFlushBits); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { write_mode(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;
  static uint64_t read_mode() { return _mm_getcsr(); }
  static void write_mode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 1U << 24;
  static uint64_t read_mode() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kFlushBits = 0;
  static uint64_t read_mode() { return 0; }
  static void write_mode(uint64_t /*mode*/) {}
#endif

  uint64_t saved_;
};

}  // namespace minite::cpu
