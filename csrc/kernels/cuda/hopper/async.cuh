// Hopper's asynchronous copies, barriers and clusters.
#pragma once

#include <cuda.h>

#include "kernels/cuda/launch.cuh"

namespace minite::cuda {

inline constexpr int kWarpgroupThreads = 128;
// Tiles in shared memory have rows of this many bytes, the width of the hardware's swizzle.
inline constexpr int kTileRowBytes = 128;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Passing a shared address through a shuffle keeps it in a register: the assembler would otherwise
// work it out again, slowly, at each use.
template <typename Memory>
__device__ __forceinline__ Memory& keep_address(Memory& memory) {
  const uint32_t address = __shfl_sync(kAllLanes, shared_address(&memory), 0);
  return *static_cast<Memory*>(__cvta_shared_to_generic(address));
}

// A block's dynamic shared memory.
template <typename Memory>
__device__ __forceinline__ Memory& block_memory() {
  extern __shared__ __align__(1024) uint8_t dynamic_memory[];
  return keep_address(*reinterpret_cast<Memory*>(dynamic_memory));
}

// True in one lane of a warp, all of which must call it. Under a test of the lane's number, the
// assembler would wrap each copy in a slow loop over the lanes.
__device__ __forceinline__ bool elected() {
  uint32_t chosen = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen != 0;
}

// The same shared-memory location in another block of the cluster.
__device__ __forceinline__ uint32_t peer_address(const void* pointer, int block) {
  uint32_t address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(block));
  return address;
}

__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The two halves of a cluster barrier that orders nothing but publish_barriers().
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders this thread's shared-memory writes before later reads or writes by the copy engine.
__device__ __forceinline__ void fence_async_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Barrier {
  uint64_t state;

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // One arrival that stands for the reads of a whole warp, all of which must call it.
  __device__ __forceinline__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }
  // The same in both blocks of a cluster of two, if `wanted`. A branch here would make the
  // assembler run the products around it one at a time.
  __device__ __forceinline__ void arrive_as_warp_in_pair(bool wanted) {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0;\n"
        "@p mbarrier.arrive.shared::cta.b64 _, [%0];\n"
        "@p mbarrier.arrive.shared::cluster.b64 _, [%1]; }" ::"r"(shared_address(this)),
        "r"(peer_address(this, 1 - blockIdx.x % 2)), "r"(int{wanted && threadIdx.x % 32 == 0})
        : "memory");
  }
  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  // Arrives once this thread's earlier copy_word() calls have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  __device__ __forceinline__ bool has_passed(uint32_t phase) {
    uint32_t passed = 0;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "selp.b32 %0, 1, 0, done; }"
        : "=r"(passed)
        : "r"(shared_address(this)), "r"(phase)
        : "memory");
    return passed != 0;
  }
  __device__ __forceinline__ void wait(uint32_t phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(shared_address(this)),
        "r"(phase)
        : "memory");
  }
};

__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A place in a ring of stages, with the parity that its barriers are waited on.
struct RingPosition {
  int stage = 0;
  uint32_t phase = 0;

  __device__ __forceinline__ void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// Whether what a copy reads is read again soon. If not, it leaves the L2 cache first, and spares
// the activations and the kernels' own code.
enum class Reuse : uint8_t { kLikely, kNone };

__device__ __forceinline__ uint64_t cache_policy(Reuse reuse) {
  uint64_t usual = 0;
  uint64_t brief = 0;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(brief));
  return reuse == Reuse::kNone ? brief : usual;
}

__device__ __forceinline__ void copy_word(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

__device__ __forceinline__ void load_bytes(void* shared, const void* global, uint32_t bytes,
                                           Barrier& barrier, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier)), "l"(cache_policy(reuse))
      : "memory");
}

// Starts bringing memory into the L2 cache.
__device__ __forceinline__ void prefetch_bytes(const void* global, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

__device__ __forceinline__ void prefetch_tile(const CUtensorMap& map, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map),
               "r"(column), "r"(row));
}

// Writes `value` to `place` in another block, and counts its bytes at that block's `barrier`.
template <typename Value>
__device__ __forceinline__ void send(const Value& value, int block, Value* place,
                                     Barrier& barrier) {
  const auto* words = reinterpret_cast<const uint32_t*>(&value);
  const uint32_t to = peer_address(place, block);
  const uint32_t counter = peer_address(&barrier, block);
#define MINITE_SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
  if constexpr (sizeof(Value) == 4) {
    asm volatile(MINITE_SEND ".b32 [%0], %2, [%1];" ::"r"(to), "r"(counter), "r"(words[0])
                 : "memory");
  } else if constexpr (sizeof(Value) == 8) {
    asm volatile(MINITE_SEND ".v2.b32 [%0], {%2, %3}, [%1];" ::"r"(to), "r"(counter), "r"(words[0]),
                 "r"(words[1])
                 : "memory");
  } else {
    static_assert(sizeof(Value) == 16);
    asm volatile(MINITE_SEND ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to), "r"(counter),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
#undef MINITE_SEND
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// `column` counts the map's elements. What lies outside the matrix arrives as zeros.
__device__ __forceinline__ void load_tile(void* shared, const CUtensorMap& map, int row, int column,
                                          Barrier& barrier, Reuse reuse = Reuse::kLikely) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "l"(cache_policy(reuse))
      : "memory");
}

// As load_tile(), into both blocks of a cluster of two.
__device__ __forceinline__ void load_tile_for_pair(void* shared, const CUtensorMap& map, int row,
                                                   int column, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "h"(uint16_t{3})
      : "memory");
}

// What lies outside the matrix is dropped.
__device__ __forceinline__ void store_tile(const void* shared, const CUtensorMap& map, int row,
                                           int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(column), "r"(row), "r"(shared_address(shared))
      : "memory");
}

// Closes a group of this thread's store_tile() calls, which may be empty.
__device__ __forceinline__ void commit_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns once all but the last kPending groups have read their source.
template <int kPending>
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// A row-major matrix of one- or two-byte elements, copied in swizzled tiles of `tile_rows` rows.
inline CUtensorMap tile_map(const void* matrix, int element_bytes, int64_t rows, int64_t columns,
                            int tile_rows) {
  static const auto encode = [] {
    void* entry = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000,
                                           cudaEnableDefault),
          "cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
  }();
  const cuuint64_t sizes[2] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride = sizes[0] * element_bytes;
  const cuuint32_t tile[2] = {static_cast<cuuint32_t>(kTileRowBytes / element_bytes),
                              static_cast<cuuint32_t>(tile_rows)};
  const cuuint32_t steps[2] = {1, 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
      const_cast<void*>(matrix), sizes, &stride, tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled refused a " + std::to_string(rows) + " x " +
                             std::to_string(columns) + " matrix with error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace minite::cuda
