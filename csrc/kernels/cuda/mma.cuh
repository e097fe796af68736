// The tensor-core and copy instructions that every card from sm_80 has.
#pragma once

#include "kernels/cuda/launch.cuh"

namespace minite::cuda {

// Adds a[16, 16] * b[16, 8] to four sums. Lane 4g + t has row g + 8 * (i / 2) and column 2t + i % 2
// in sums[i].
__device__ __forceinline__ void multiply_16x8(float* sums, uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices of 16-bit values from shared memory, each lane naming one row. Lane 4g + t
// gets values 2t and 2t + 1 of each matrix's row g, or of its column g if transposed.
template <bool kTransposed>
__device__ __forceinline__ uint4 load_matrices(const uint4* row) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  uint4 words;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
  }
  return words;
}

// Starts copying 16 bytes to shared memory, or writing zeros there without reading.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(to))),
               "l"(from), "r"(read ? 16 : 0)
               : "memory");
}

}  // namespace minite::cuda
