#include "kernels/cpu/threads.h"

#include <omp.h>

#include <algorithm>

namespace minite::cpu {
namespace {

constexpr int64_t kLeastCyclesToShare = 8'000;  // about twice the cost of waking the threads
constexpr int64_t kCyclesPerRange = 400'000;    // long jobs are cut finer, to even out the load

}  // namespace

int64_t thread_count() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

void run_ranges(int64_t count, int64_t cycles_each, RangeFunction function, const void* context) {
  if (count <= 0) return;
  const int64_t cycles = count * cycles_each;
  const int64_t threads = thread_count();
  if (threads == 1 || count == 1 || cycles < kLeastCyclesToShare) {
    function(context, 0, count);
    return;
  }
  const int64_t rounds = std::clamp<int64_t>(cycles / (threads * kCyclesPerRange), 1, 16);
  const int64_t ranges = std::min(count, threads * rounds);
#pragma omp parallel for schedule(dynamic)
  for (int64_t range = 0; range < ranges; ++range) {
    function(context, count * range / ranges, count * (range + 1) / ranges);
  }
}

}  // namespace minite::cpu
