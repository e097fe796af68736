// The KV cache's layout. A page holds, for each KV head, its tokens' keys and then their values.
// An entry is one token's key or value in one head:
//   BF16   the values
//   FP8    the bytes, then the FP32 outer scale
//   NVFP4  the codes, the block scales, then the FP32 outer scale
#pragma once

#include "kernels/cpu/tuned/families.h"

MINITE_SIMD_BEGIN

enum class KvSide : uint8_t { kKey, kValue };

class KvCache {
 public:
  KvCache(AttentionShape shape, void* pages);

  [[nodiscard]] int64_t entry_bytes() const { return entry_bytes_; }
  [[nodiscard]] int64_t page_bytes() const {
    return entry_bytes_ * kPageTokens * 2 * shape_.kv_heads;
  }

  [[nodiscard]] uint8_t* entry(int64_t page, int head, KvSide side, int64_t position = 0) const {
    const int64_t run = 2 * head + static_cast<int>(side);
    return pages_ + page * page_bytes() +
           (run * kPageTokens + position % kPageTokens) * entry_bytes_;
  }

  void encode(const Bf16* values, uint8_t* entry) const;
  void decode(const uint8_t* entry, Bf16* values) const;

  // The first `count` tokens of a page, as [count, head_dim]: in place, or decoded into `buffer`.
  [[nodiscard]] const Bf16* view(int64_t page, int head, KvSide side, int64_t count,
                                 Bf16* buffer) const;

  // Starts to fetch what view() will read.
  void prefetch_page(int64_t page, int head, KvSide side, int64_t count) const {
    for (int64_t at = 0; at < count * entry_bytes_; at += kCacheLine)
      prefetch(entry(page, head, side), at);
  }

 private:
  AttentionShape shape_;
  uint8_t* pages_;
  int64_t entry_bytes_;
};

MINITE_SIMD_END
