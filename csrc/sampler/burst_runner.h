// Runs decode steps in bursts. A burst is one upload, several steps and one download: in between,
// tokens, positions and stop flags stay on the device.
#pragma once

#include "model/decoder.h"
#include "ops/runtime/graphs.h"

namespace minite {

inline constexpr int64_t kLeastTablePages = 32;
inline constexpr int64_t kRowStopTokens = 16;

struct BurstRow {
  int32_t token = 0;
  int32_t position = 0;
  int32_t last_position = 0;  // of the last token that the row may read
  uint64_t key = 0;
  std::span<const int32_t> pages;
  SamplingParams params{};
  std::span<const int32_t> stop_tokens{};  // the row runs on past all but the first kRowStopTokens
};

// Valid until the next burst.
struct BurstOutput {
  std::span<const int32_t> tokens;
  std::span<const float> log_probs;
  std::span<const float> entropy;
  at::Tensor routes{};  // with keep_routes(): int32 [tokens, sparse layers, top_k], on the host
};

struct BurstLimits {
  int64_t rows = 0;   // a bucket
  int64_t pages = 0;  // of one row
  int64_t steps = 0;

  bool operator==(const BurstLimits&) const = default;
};

class BurstRunner {
 public:
  // `decoder` must outlive the runner. Its weights may change in place.
  BurstRunner(const Decoder& decoder, BurstLimits limits, bool use_graphs);

  void keep_routes(bool keep) { keep_routes_ = keep; }
  std::vector<BurstOutput> run(std::span<const BurstRow> rows, int64_t steps,
                               const at::Tensor& cache);

  [[nodiscard]] BurstLimits limits() const { return limits_; }

 private:
  struct Layout;

  void write_rows(const Layout& layout, std::span<const BurstRow> rows) const;
  // Returns each step's routes, if they are kept.
  std::vector<at::Tensor> launch_steps(const Layout& layout, int64_t steps,
                                       const at::Tensor& cache);
  [[nodiscard]] std::vector<BurstOutput> read_rows(const Layout& layout, int64_t count) const;

  const Decoder& decoder_;
  BurstLimits limits_;
  bool keep_routes_ = false;
  at::Tensor routes_;  // of the latest step: int32 [sparse layers, rows, top_k]
  at::Tensor scratch_;
  int64_t scratch_pages_ = 0;  // the table width that it was zeroed for
  at::Tensor state_;           // bytes, divided by a Layout
  at::Tensor host_state_;      // its pinned twin; on the CPU, the same tensor
  std::unique_ptr<GraphSet> graphs_;
  std::pair<const void*, int64_t> captured_cache_;  // the address and pages that the graphs use
};

}  // namespace minite
