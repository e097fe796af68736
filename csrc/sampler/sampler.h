// The sampler: runs the scheduler's plans on a packed store.
//
// A job is start(), advance() until it returns false, then finish(). The caller drives that loop so
// that it can be interrupted between bursts.
#pragma once

#include <map>
#include <optional>

#include "model/store.h"
#include "sampler/burst_runner.h"
#include "sampler/job.h"
#include "sampler/kv_cache.h"

namespace minite {

struct SamplerOptions {
  std::optional<int64_t> cache_tokens;  // absent: what the job needs, within free memory
  int64_t max_batch = 512;
  int64_t prefill_tokens = 8192;
  int64_t burst_steps = 16;
  bool cuda_graphs = true;
};

struct Answer {
  std::vector<int32_t> tokens;
  std::vector<float> log_probs;
  std::vector<float> entropy;
  // With keep_routes(), pieces [tokens, sparse layers, top_k] that cover the prompt and the answer
  // but its last token.
  std::vector<at::Tensor> routes;
};

// Of the latest job.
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

  // Drops any unfinished job. `free_bytes` is the device's unused memory.
  void start(const JobArguments& arguments, int64_t free_bytes);
  // For timing decode steps at long contexts: the job's prompts are not computed. The cache holds
  // other keys and values instead, so the answers mean nothing.
  void skip_prefill();
  // Makes the job record which experts each token went to.
  void keep_routes();
  // Runs one plan. Returns whether work is left.
  bool advance();
  // In prompt order, then sample order.
  std::vector<Answer> finish();
  // Frees the cache, and drops any unfinished job.
  void release();

  [[nodiscard]] SamplerStats stats() const { return stats_; }

 private:
  struct Progress {
    Scheduler scheduler;
    std::vector<uint64_t> keys;
    std::vector<Answer> answers;
    int64_t store_version = 0;
    bool prefill = true;
    bool keep_routes = false;
    std::map<int64_t, at::Tensor> prompt_routes{};  // by request, from its latest prefill
  };

  [[nodiscard]] int64_t choose_cache_pages(const Job& job, int64_t free_bytes) const;
  void fit_runner(const Job& job);
  Progress& progress();
  void run_prefill(std::span<const Prefill> batch, Progress& job);
  void decode_burst(const Plan& plan, Progress& job);

  c10::intrusive_ptr<PackedStore> store_;
  SamplerOptions options_;
  KvCache cache_;
  std::optional<BurstRunner> runner_;
  std::optional<Progress> progress_;
  SamplerStats stats_;
};

}  // namespace minite
