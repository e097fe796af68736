// Which pages of the KV cache are in use. The samples of one prompt share pages, so each has a
// count.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "kernels/attention_kernels.h"

namespace minite {

constexpr int64_t pages_for(int64_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

class PagePool {
 public:
  explicit PagePool(int64_t num_pages) : owners_(num_pages), free_(num_pages) {
    std::iota(free_.rbegin(), free_.rend(), 0);
  }

  [[nodiscard]] int64_t num_free() const { return std::ssize(free_); }

  // Extends `pages` to `count` pages. The caller has checked that enough are free.
  void extend(std::vector<int32_t>& pages, int64_t count) {
    while (std::ssize(pages) < count) {
      pages.push_back(free_.back());
      free_.pop_back();
      owners_[pages.back()] = 1;
    }
  }

  int32_t share(int32_t page) {
    ++owners_[page];
    return page;
  }

  void release(std::vector<int32_t>& pages) {
    for (const int32_t page : pages) {
      if (--owners_[page] == 0) free_.push_back(page);
    }
    pages.clear();
  }

 private:
  std::vector<int32_t> owners_;
  std::vector<int32_t> free_;
};

}  // namespace minite
