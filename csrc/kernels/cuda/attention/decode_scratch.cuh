// The memory in which the blocks of decode() leave their results for one another.
#pragma once

#include "kernels/attention_kernels.h"
#include "kernels/cuda/attention/softmax.cuh"

namespace minite::cuda::decoding {

// A row has a counter for each team of heads, which is zero between calls, and one spare. Then come
// its rotated queries, and for each head and chunk a softmax and weighted values.
class Scratch {
 public:
  Scratch(void* memory, AttentionShape shape, int64_t max_pages)
      : memory_(static_cast<uint8_t*>(memory)),
        chunks_(chunks_before(static_cast<int>(ceil_div(max_pages * kPageTokens, kTileKeys)))),
        queries_(whole_lines((shape.heads + 1) * sizeof(int))),
        softmaxes_(queries_ + whole_lines(sizeof(Bf16) * shape.heads * shape.head_dim)),
        sums_(softmaxes_ + whole_lines(sizeof(float2) * shape.heads * chunks_)),
        row_bytes_(sums_ + whole_lines(sizeof(float) * shape.heads * chunks_ * shape.head_dim)) {}

  int64_t row_bytes() const { return row_bytes_; }

  __device__ unsigned* claimed_tasks() const { return at<unsigned>(0, 0); }
  __device__ int* counter(int row, int team) const { return at<int>(row, 0) + 1 + team; }

  template <int kDim>
  __device__ Bf16* query(int row, int head) const {
    return at<Bf16>(row, queries_) + head * kDim;
  }

  __device__ float2* softmax(int row, int head, int chunk) const {
    return at<float2>(row, softmaxes_) + (head * chunks_ + chunk);
  }

  // The order of a head's dimensions is up to the kernel.
  template <int kDim>
  __device__ float4* sums(int row, int head, int chunk) const {
    return at<float4>(row, sums_) + (head * chunks_ + chunk) * (kDim / 4);
  }

 private:
  static int64_t whole_lines(size_t bytes) {
    return static_cast<int64_t>(ceil_div(bytes, 128) * 128);
  }

  template <typename T>
  __device__ T* at(int row, int64_t offset) const {
    return reinterpret_cast<T*>(memory_ + row * row_bytes_ + offset);
  }

  uint8_t* memory_;
  int chunks_;
  int64_t queries_;
  int64_t softmaxes_;
  int64_t sums_;
  int64_t row_bytes_;
};

}  // namespace minite::cuda::decoding
