// Finds the pages that already hold the keys and values of a sequence's first tokens.
//
// It is a tree with a page at each node. Tokens are compared, never hashed, so a match is certain.
#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <unordered_map>

#include "sampler/page_pool.h"

namespace minite {

struct PrefixMatch {
  std::vector<int32_t> full_pages;  // nobody writes to these again
  // The page whose first slots hold the next `partial_tokens`, fewer than a page of them.
  int32_t partial_page = -1;
  int64_t partial_tokens = 0;

  [[nodiscard]] int64_t tokens() const {
    return std::ssize(full_pages) * kPageTokens + partial_tokens;
  }
};

class PrefixIndex {
 public:
  // Sequences find only pages of their own `scope`, which is not negative.
  [[nodiscard]] PrefixMatch find(int64_t scope, std::span<const int32_t> tokens) const {
    PrefixMatch match;
    for (int64_t parent = ~scope; match.tokens() < std::ssize(tokens);) {
      const Key key = key_of(parent, tokens, std::ssize(match.full_pages));
      const auto next = nodes_.lower_bound(key);
      if (next != nodes_.end() && next->first == key && std::ssize(key.second) == kPageTokens) {
        match.full_pages.push_back(next->second.page);
        parent = next->second.id;
        continue;
      }
      // In sorted order, the longest common prefix is with a neighbour.
      if (next != nodes_.end()) improve(match, key, *next);
      if (next != nodes_.begin()) improve(match, key, *std::prev(next));
      break;
    }
    return match;
  }

  // Records that `pages` hold `tokens`. Of two pages with equal contents it keeps one in use.
  void record(int64_t scope, std::span<const int32_t> tokens, std::span<const int32_t> pages,
              const PagePool& pool) {
    int64_t parent = ~scope;
    for (int64_t i = 0; i < pages_for(std::ssize(tokens)); ++i) {
      const auto [node, is_new] =
          nodes_.try_emplace(key_of(parent, tokens, i), Node{next_id_++, pages[i]});
      if (is_new || pool.is_free(node->second.page)) {
        if (!is_new) node_of_.erase(node->second.page);
        forget(pages[i]);
        node->second.page = pages[i];
        node_of_[pages[i]] = node;
      }
      parent = node->second.id;
    }
  }

  // Ids are never used again, so the pages below this one can no longer be found.
  void forget(int32_t page) {
    if (const auto entry = node_of_.extract(page)) nodes_.erase(entry.mapped());
  }

  [[nodiscard]] bool contains(int32_t page) const { return node_of_.contains(page); }
  [[nodiscard]] bool empty() const { return nodes_.empty(); }

 private:
  using Key = std::pair<int64_t, std::vector<int32_t>>;  // the parent's id, and the page's tokens
  struct Node {
    int64_t id;
    int32_t page;
  };
  using Nodes = std::map<Key, Node>;

  static Key key_of(int64_t parent, std::span<const int32_t> tokens, int64_t page) {
    const auto rest = tokens.subspan(page * kPageTokens);
    return {parent,
            {rest.begin(), rest.begin() + std::min<int64_t>(kPageTokens, std::ssize(rest))}};
  }

  static void improve(PrefixMatch& match, const Key& key, const Nodes::value_type& node) {
    if (node.first.first != key.first) return;
    const int64_t common =
        std::ranges::mismatch(key.second, node.first.second).in1 - key.second.begin();
    if (common <= match.partial_tokens) return;
    match.partial_page = node.second.page;
    match.partial_tokens = common;
  }

  Nodes nodes_;
  std::unordered_map<int32_t, Nodes::iterator> node_of_;
  int64_t next_id_ = 0;
};

}  // namespace minite
