// Splits independent work between OpenMP's threads.
#pragma once

#include <cstdint>

namespace minite::cpu {

// How many threads a loop that starts here may use.
int64_t thread_count();

using RangeFunction = void (*)(const void* context, int64_t begin, int64_t end);

void run_ranges(int64_t count, int64_t cycles_each, RangeFunction function, const void* context);

// Calls body(begin, end) on ranges that cover [0, count). The ranges change with the thread count,
// so no result may depend on them. `cycles_each` is a rough cost: small jobs stay on one thread.
template <typename Body>
void parallel_for(int64_t count, int64_t cycles_each, const Body& body) {
  const auto call = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_ranges(count, cycles_each, call, &body);
}

}  // namespace minite::cpu
