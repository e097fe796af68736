// The memory behind the pages: all layers' keys and values, in one allocation.
#pragma once

#include "model/decoder.h"
#include "sampler/scheduler.h"

namespace minite {

class KvCache {
 public:
  // Of one page in all layers.
  static int64_t page_bytes(const Decoder& decoder);

  // Keeps the contents, so the old memory and the new are both held for a moment.
  void grow(const Decoder& decoder, int64_t num_pages);
  void release() { bytes_.reset(); }

  void prefill(const Decoder& decoder, std::span<const Prefill> batch, int64_t piece_tokens,
               const at::Tensor& experts = {}) const;
  void copy_page(int64_t from, int64_t to) const;
  // Gives every page real keys and values at the cost of computing one, for timing.
  void fill(const Decoder& decoder) const;

  [[nodiscard]] int64_t num_pages() const { return bytes_.defined() ? bytes_.size(1) : 0; }
  // uint8 [layers, pages, bytes]
  [[nodiscard]] const at::Tensor& bytes() const { return bytes_; }

 private:
  at::Tensor bytes_;
};

}  // namespace minite
