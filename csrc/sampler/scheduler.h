// Decides what the sampler runs next: admission, shared prompts, pre-emption and burst length.
// It touches no tensor.
//
// A sequence's cache holds all its tokens but the last, which the next decode step reads. So every
// sampled token comes from a decode step, and prefill needs no head.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "sampler/page_pool.h"

namespace minite {

struct Request {
  std::vector<int32_t> prompt;          // not empty
  std::vector<int64_t> max_new_tokens;  // one for each sample; each at least 1
};

struct Sequence {
  int64_t request = 0;
  int64_t sample = 0;
  int64_t prompt_length = 0;
  int64_t max_length = 0;
  std::vector<int32_t> tokens;  // the prompt, then the answer so far
  std::vector<int32_t> pages;

  // Of the token that the next step reads.
  [[nodiscard]] int64_t position() const { return std::ssize(tokens) - 1; }
  [[nodiscard]] int64_t steps_left() const { return max_length - std::ssize(tokens); }
};

struct Prefill {
  std::vector<int32_t> tokens;  // from position 0
  std::vector<int32_t> pages;
  int64_t request = 0;
};

// To be run in this order: prefills, page copies, then `steps` decode steps of the running rows.
struct Plan {
  std::vector<std::vector<Prefill>> prefill_batches;
  std::vector<int64_t> copy_from;
  std::vector<int64_t> copy_to;
  std::vector<int64_t> rows;  // indices of sequences
  int64_t steps = 0;
};

struct SchedulerLimits {
  int64_t num_pages = 0;  // at least pages_for_longest()
  int64_t max_batch = 1;
  int64_t prefill_tokens = 1;  // in one batch, unless a single sequence is longer
  int64_t burst_steps = 1;
};

// The batch size that `rows` is padded to, so that few CUDA graphs serve all sizes.
int64_t bucket_for(int64_t rows);

// The fewest pages that can run the requests.
int64_t pages_for_longest(std::span<const Request> requests);
// Enough pages to run them without pre-emption.
int64_t pages_for_all(std::span<const Request> requests, int64_t max_batch);

class Scheduler {
 public:
  Scheduler(std::span<const Request> requests, SchedulerLimits limits);

  [[nodiscard]] bool done() const { return running_.empty() && waiting_.empty(); }
  // Not to be called when done.
  Plan next();
  // Takes what a row of the last plan produced.
  void append(int64_t index, std::span<const int32_t> tokens, bool finished);

  // In request order, then sample order.
  [[nodiscard]] const std::vector<Sequence>& sequences() const { return sequences_; }
  [[nodiscard]] int64_t free_pages() const { return pool_.num_free(); }
  [[nodiscard]] int64_t preemptions() const { return preemptions_; }

 private:
  void make_room();
  void admit(Plan& plan);
  bool try_admit(Plan& plan, int64_t spare_pages);
  void add_prefill(Plan& plan, const Sequence& sequence);
  [[nodiscard]] int64_t burst_steps() const;
  [[nodiscard]] int64_t missing_pages(int64_t steps) const;

  SchedulerLimits limits_;
  PagePool pool_;
  std::vector<Sequence> sequences_;
  std::deque<int64_t> waiting_;
  std::vector<int64_t> running_;  // oldest first
  // The cached prompt of the first waiting sequence, kept from an earlier sample of its request.
  std::vector<int32_t> prompt_pages_;
  int64_t batched_tokens_ = 0;  // in the plan's last prefill batch
  int64_t preemptions_ = 0;
};

}  // namespace minite
