#include "sampler/scheduler.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

namespace minite {
namespace {

// The pages that a sequence needs to take `steps` more steps, or to reach its end.
int64_t pages_after(const Sequence& sequence, int64_t steps) {
  return pages_for(sequence.position() + std::min(steps, sequence.steps_left()));
}

int64_t sum_of_largest(std::vector<int64_t> values, int64_t count) {
  std::ranges::sort(values, std::greater{});
  return std::accumulate(values.begin(), values.begin() + std::min(count, std::ssize(values)),
                         int64_t{0});
}

}  // namespace

int64_t bucket_for(int64_t rows) {
  if (rows <= 8) return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
  const int64_t step = rows <= 32 ? 8 : rows <= 128 ? 16 : rows <= 256 ? 32 : 64;
  return (rows + step - 1) / step * step;
}

int64_t pages_for_longest(std::span<const Request> requests) {
  int64_t tokens = 0;
  for (const Request& request : requests) {
    tokens =
        std::max(tokens, std::ssize(request.prompt) - 1 + std::ranges::max(request.max_new_tokens));
  }
  return pages_for(tokens);
}

int64_t pages_for_all(std::span<const Request> requests, int64_t max_batch) {
  std::vector<int64_t> shared;
  std::vector<int64_t> own;
  for (const Request& request : requests) {
    const int64_t cached = std::ssize(request.prompt) - 1;
    shared.push_back(cached / kPageTokens);
    for (const int64_t count : request.max_new_tokens) {
      own.push_back(pages_for(cached + count) - shared.back());
    }
  }
  // One more of each, for the prompt that is kept for a waiting sample.
  return sum_of_largest(shared, max_batch + 1) + sum_of_largest(own, max_batch + 1);
}

Scheduler::Scheduler(std::span<const Request> requests, SchedulerLimits limits)
    : limits_(limits), pool_(limits.num_pages) {
  for (int64_t index = 0; index < std::ssize(requests); ++index) {
    const Request& request = requests[index];
    const int64_t length = std::ssize(request.prompt);
    for (int64_t sample = 0; sample < std::ssize(request.max_new_tokens); ++sample) {
      waiting_.push_back(std::ssize(sequences_));
      sequences_.push_back(
          {index, sample, length, length + request.max_new_tokens[sample], request.prompt, {}});
    }
  }
}

Plan Scheduler::next() {
  // Only make_room() frees pages, and it runs first. So no page that this plan fills or copies from
  // is handed out again before the plan has run.
  Plan plan;
  make_room();
  admit(plan);
  plan.steps = burst_steps();
  plan.rows = running_;
  for (const int64_t index : running_) {
    pool_.extend(sequences_[index].pages, pages_after(sequences_[index], plan.steps));
  }
  return plan;
}

void Scheduler::append(int64_t index, std::span<const int32_t> tokens, bool finished) {
  Sequence& sequence = sequences_[index];
  sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
  if (finished) {
    pool_.release(sequence.pages);
    std::erase(running_, index);
  }
}

int64_t Scheduler::missing_pages(int64_t steps) const {
  int64_t missing = 0;
  for (const int64_t index : running_) {
    const Sequence& sequence = sequences_[index];
    missing += std::max<int64_t>(0, pages_after(sequence, steps) - std::ssize(sequence.pages));
  }
  return missing;
}

// Pre-empts the newest sequences until the rest can take a step. The oldest always fits alone.
void Scheduler::make_room() {
  while (missing_pages(1) > pool_.num_free()) {
    if (!prompt_pages_.empty()) {
      pool_.release(prompt_pages_);
      continue;
    }
    pool_.release(sequences_[running_.back()].pages);
    waiting_.push_front(running_.back());
    running_.pop_back();
    ++preemptions_;
  }
}

void Scheduler::admit(Plan& plan) {
  // Everyone keeps room for a page of growth, or a newcomer would be pre-empted again at once.
  while (!waiting_.empty() && std::ssize(running_) < limits_.max_batch &&
         try_admit(plan, pool_.num_free() - missing_pages(kPageTokens))) {
  }
}

bool Scheduler::try_admit(Plan& plan, int64_t spare_pages) {
  const int64_t index = waiting_.front();
  Sequence& sequence = sequences_[index];
  const int64_t cached = sequence.position();
  const auto is_new_sample = [&](const Sequence& other) {
    return other.request == sequence.request && std::ssize(other.tokens) == other.prompt_length;
  };
  bool keep_prompt =
      is_new_sample(sequence) && waiting_.size() > 1 && is_new_sample(sequences_[waiting_[1]]);
  const bool ends_mid_page = cached % kPageTokens != 0;
  const int64_t needed = pages_after(sequence, kPageTokens) - std::ssize(prompt_pages_) +
                         (keep_prompt && ends_mid_page ? 1 : 0);
  if (needed > spare_pages) {
    if (!running_.empty()) return false;
    keep_prompt = false;
  }

  sequence.pages.swap(prompt_pages_);
  if (sequence.pages.empty() && cached > 0) {
    pool_.extend(sequence.pages, pages_for(cached));
    add_prefill(plan, sequence);
  }
  if (keep_prompt) {
    // Full pages never change again. This sample will write into the last one, so that is copied.
    for (int64_t page = 0; page < cached / kPageTokens; ++page) {
      prompt_pages_.push_back(pool_.share(sequence.pages[page]));
    }
    if (ends_mid_page) {
      pool_.extend(prompt_pages_, pages_for(cached));
      std::swap(prompt_pages_.back(), sequence.pages.back());
      plan.copy_from.push_back(prompt_pages_.back());
      plan.copy_to.push_back(sequence.pages.back());
    }
  }
  running_.push_back(index);
  waiting_.pop_front();
  return true;
}

void Scheduler::add_prefill(Plan& plan, const Sequence& sequence) {
  if (plan.prefill_batches.empty() ||
      batched_tokens_ + sequence.position() > limits_.prefill_tokens) {
    plan.prefill_batches.emplace_back();
    batched_tokens_ = 0;
  }
  batched_tokens_ += sequence.position();
  plan.prefill_batches.back().push_back(
      {{sequence.tokens.begin(), sequence.tokens.end() - 1}, sequence.pages, sequence.request});
}

// A burst stops as soon as known ends let a waiting sequence in, or a smaller bucket take over.
int64_t Scheduler::burst_steps() const {
  const int64_t rows = std::ssize(running_);
  int64_t ends = 1;
  while (waiting_.empty() && ends < rows && bucket_for(rows - ends) == bucket_for(rows)) ++ends;

  std::vector<int64_t> steps_left;
  for (const int64_t index : running_) steps_left.push_back(sequences_[index].steps_left());
  std::ranges::nth_element(steps_left, steps_left.begin() + ends - 1);
  int64_t steps = std::min(limits_.burst_steps, steps_left[ends - 1]);
  while (steps > 1 && missing_pages(steps) > pool_.num_free()) steps /= 2;
  return steps;
}

}  // namespace minite
