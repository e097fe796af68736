// Which pages of the KV cache are in use. Sequences share pages, so each has a count.
#pragma once

#include <cstdint>
#include <list>
#include <vector>

#include "kernels/attention_kernels.h"

namespace minite {

constexpr int64_t pages_for(int64_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

class PagePool {
 public:
  [[nodiscard]] int64_t size() const { return std::ssize(pages_); }
  [[nodiscard]] int64_t num_free() const { return std::ssize(free_); }
  [[nodiscard]] bool is_free(int32_t page) const { return pages_[page].owners == 0; }

  void grow(int64_t num_pages) {
    const auto used_before = free_.begin();
    while (size() < num_pages) {
      pages_.push_back({0, free_.insert(used_before, static_cast<int32_t>(size()))});
    }
  }

  // The free page that is least worth keeping. The caller has checked that there is one.
  int32_t take() { return share(free_.front()); }

  // A free page keeps its contents until it is taken, so it may be shared too.
  int32_t share(int32_t page) {
    if (pages_[page].owners++ == 0) free_.erase(pages_[page].place);
    return page;
  }

  void release(int32_t page, bool worth_keeping) {
    if (--pages_[page].owners > 0) return;
    pages_[page].place = free_.insert(worth_keeping ? free_.end() : free_.begin(), page);
  }

 private:
  struct Page {
    int32_t owners;
    std::list<int32_t>::iterator place;  // while it is free
  };

  std::vector<Page> pages_;
  std::list<int32_t> free_;
};

}  // namespace minite
