// What ends an answer before its length does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace minite {

struct Stops {
  std::vector<int32_t> tokens;                  // sorted
  std::vector<std::vector<int32_t>> sequences;  // none is empty

  // `answer` is not empty.
  [[nodiscard]] bool end(std::span<const int32_t> answer) const {
    return std::ranges::binary_search(tokens, answer.back()) ||
           std::ranges::any_of(sequences, [&](const std::vector<int32_t>& stop) {
             return stop.size() <= answer.size() &&
                    std::ranges::equal(stop, answer.last(stop.size()));
           });
  }
};

}  // namespace minite
