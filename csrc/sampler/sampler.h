// The sampler: runs the scheduler's plans on a packed store.
//
// The caller drives it: add() and take() at any time, reserve() after adding, and step() while
// answers are unfinished.
#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include "model/store.h"
#include "sampler/burst_runner.h"
#include "sampler/job.h"
#include "sampler/kv_cache.h"

namespace minite {

struct SamplerOptions {
  std::optional<int64_t> cache_tokens;  // absent: what the requests need, within free memory
  int64_t max_batch = 512;
  int64_t prefill_tokens = 8192;
  int64_t burst_steps = 16;
  bool cuda_graphs = true;
  // Whether requests keep coming. If so they reuse one another's pages, memory is reserved ahead of
  // need, and a sync starts unfinished answers again. If not, a sync while sampling is an error.
  bool open = true;
};

enum class Ending : uint8_t { kNone, kStop, kLength, kNotFinite };

struct Answer {
  std::vector<int32_t> tokens;
  std::vector<float> log_probs;
  std::vector<float> entropy;
  // With keep_routes, pieces [tokens, sparse layers, top_k] that cover the prompt and the answer
  // but its last token.
  std::vector<at::Tensor> routes;
  Ending ending = Ending::kNone;
};

// Since the last clear().
struct SamplerStats {
  int64_t steps = 0;
  int64_t prefill_tokens = 0;
  int64_t preemptions = 0;
  int64_t cache_tokens = 0;
  int64_t cache_bytes = 0;
};

class Sampler : public torch::CustomClassHolder {
 public:
  Sampler(c10::intrusive_ptr<PackedStore> store, const SamplerOptions& options);

  // Adds all of the job or none. Returns its answers' ids, in prompt order and then sample order.
  // `free_bytes` is the device's unused memory.
  std::vector<int64_t> add(const JobArguments& arguments, int64_t free_bytes);
  // Fits the cache and the decode buffers to the answers that were added.
  void reserve(int64_t free_bytes);
  // Runs one plan, and returns the answers that it ended. An exception drops all answers.
  std::vector<int64_t> step();
  [[nodiscard]] const Answer& answer(int64_t id) const { return slots_.at(id).answer; }
  // Removes an answer, ended or not.
  Answer take(int64_t id);

  // For timing decode steps at long contexts: until clear(), prompts are not computed. The cache
  // holds other keys and values instead, so the answers mean nothing.
  void skip_prefill();
  // Drops all answers, cached prefixes and counts.
  void clear();
  // Frees the cache until the next reserve(). Unfinished answers are then prefilled again.
  void release();

  [[nodiscard]] SamplerStats stats() const;
  [[nodiscard]] const Scheduler& scheduler() const { return scheduler_; }

 private:
  struct Slot {
    std::shared_ptr<const Sampling> sampling;
    uint64_t key = 0;
    // With keep_routes: its group's, from the latest prefill.
    std::shared_ptr<at::Tensor> prompt_routes;
    Answer answer{};
  };

  [[nodiscard]] int64_t affordable_pages(int64_t least, int64_t free_bytes) const;
  void fit_cache(int64_t free_bytes);
  void grow_cache(int64_t pages, int64_t least);
  void fit_runner();
  void follow_weights();
  void run_prefill(std::span<const Prefill> batch);
  std::vector<int64_t> decode_burst(const Plan& plan);
  void record(int64_t id, const BurstOutput& output);

  c10::intrusive_ptr<PackedStore> store_;
  SamplerOptions options_;
  SchedulerLimits limits_;
  Scheduler scheduler_;
  KvCache cache_;
  bool cut_short_ = false;  // no larger piece of memory was free
  std::optional<BurstRunner> runner_;
  std::unordered_map<int64_t, Slot> slots_;
  int64_t store_version_ = 0;  // of the cache's contents
  bool skips_prefill_ = false;
  SamplerStats stats_;
};

}  // namespace minite
