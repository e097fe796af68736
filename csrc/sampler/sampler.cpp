#include "sampler/sampler.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>

#include "model/inference.h"

namespace minite {
namespace {

// The rest is for prefill's activations and the logits.
constexpr double kCacheShareOfFreeMemory = 0.8;
constexpr int64_t kLargestOption = int64_t{1} << 30;
constexpr int64_t kLongestBurst = 1024;
// What an open sampler starts with, since a larger cache or batch needs new graphs.
constexpr int64_t kLeastOpenPages = 256;
constexpr int64_t kLeastOpenRows = 512;

void check_option(const char* name, int64_t value, int64_t largest = kLargestOption) {
  TORCH_CHECK_VALUE(value >= 1 && value <= largest, "Sampler: ", name, " must be from 1 to ",
                    largest, ", got ", value);
}

SchedulerLimits checked_limits(const SamplerOptions& options) {
  if (options.cache_tokens) check_option("cache_tokens", *options.cache_tokens);
  check_option("max_batch", options.max_batch);
  check_option("prefill_tokens", options.prefill_tokens);
  check_option("burst_steps", options.burst_steps, kLongestBurst);
  return {.max_batch = options.max_batch,
          .prefill_tokens = options.prefill_tokens,
          .burst_steps = options.burst_steps};
}

int64_t power_of_two_from(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(value)));
}

// Buffers outlive a call, so they must not be inference tensors: a later call could not write them.
struct Scope {
  explicit Scope(const Decoder& decoder) : device(decoder.engine.device) {}

  c10::DeviceGuard device;
  c10::InferenceMode normal_tensors{false};
  c10::NoGradGuard no_grad;
};

}  // namespace

Sampler::Sampler(c10::intrusive_ptr<PackedStore> store, const SamplerOptions& options)
    : store_(std::move(store)),
      options_(options),
      limits_(checked_limits(options)),
      scheduler_(limits_),
      store_version_(store_->version()) {}

std::vector<int64_t> Sampler::add(const JobArguments& arguments, int64_t free_bytes) {
  Job job = make_job(arguments, store_->decoder().config);
  if (job.requests.empty()) return {};
  (void)affordable_pages(pages_for(job.longest - 1), free_bytes);
  const auto sampling = std::make_shared<const Sampling>(std::move(job.sampling));
  std::vector<int64_t> ids;
  for (Request& request : job.requests) {
    // Pages do not hold routes, so only those who share the prompt's routes may share its pages.
    request.isolated = !options_.open || arguments.keep_routes;
    const auto routes = arguments.keep_routes ? std::make_shared<at::Tensor>() : nullptr;
    const int64_t first = scheduler_.add(request);
    for (int64_t id = first; id < first + arguments.samples_per_prompt; ++id) {
      slots_[id] = {sampling, job.keys[ids.size()], routes};
      ids.push_back(id);
    }
  }
  return ids;
}

// The largest cache that the options and the memory allow. It raises if that is below `least`.
int64_t Sampler::affordable_pages(int64_t least, int64_t free_bytes) const {
  const int64_t page_bytes = KvCache::page_bytes(store_->decoder());
  const int64_t held = cache_.num_pages();
  const int64_t available = held + free_bytes / page_bytes;
  if (options_.cache_tokens) {
    TORCH_CHECK_WITH(OutOfMemoryError, pages_for(*options_.cache_tokens) <= available,
                     "generate: cache_tokens is ", *options_.cache_tokens,
                     ", but free memory holds ", available * kPageTokens);
    TORCH_CHECK_VALUE(pages_for(*options_.cache_tokens) >= least,
                      "generate: the longest prompt and answer need cache_tokens of at least ",
                      least * kPageTokens, ", got ", *options_.cache_tokens);
    return pages_for(*options_.cache_tokens);
  }
  const auto affordable = std::max(
      held, static_cast<int64_t>(kCacheShareOfFreeMemory * static_cast<double>(available)));
  TORCH_CHECK_VALUE(affordable >= least, "generate: the longest prompt and answer need ",
                    least * page_bytes >> 20, " MiB of KV cache, but there is room for ",
                    affordable * page_bytes >> 20,
                    " MiB; lower max_new_tokens or choose a smaller kv_cache type");
  return affordable;
}

void Sampler::reserve(int64_t free_bytes) {
  if (scheduler_.pages_for_longest() == 0) return;
  const Scope scope(store_->decoder());
  follow_weights();
  fit_cache(free_bytes);
  fit_runner();
}

void Sampler::fit_cache(int64_t free_bytes) {
  const Decoder& decoder = store_->decoder();
  const int64_t page_bytes = KvCache::page_bytes(decoder);
  const int64_t held = cache_.num_pages();
  const int64_t least = scheduler_.pages_for_longest();
  int64_t pages = affordable_pages(least, free_bytes);
  if (!options_.cache_tokens) {
    int64_t wanted = scheduler_.pages_for_all();
    // Half as much again keeps the pages of conversations that are between two turns.
    if (options_.open) wanted = std::max(kLeastOpenPages, power_of_two_from(wanted + wanted / 2));
    // Never below the last size: that tends to get the same address, which keeps the graphs.
    pages = std::min(pages, std::max(wanted, pages_for(stats_.cache_tokens)));
  }
  // Free memory wavers, and a slightly larger cache is not worth moving to.
  const bool gains_little = pages < held + held / 4 || cut_short_;
  if (scheduler_.has_contents() && held >= least && gains_little) return;
  const bool both_fit = static_cast<double>(pages * page_bytes) <=
                        kCacheShareOfFreeMemory * static_cast<double>(free_bytes);
  if (pages != held && !(scheduler_.has_contents() && both_fit)) release();
  grow_cache(pages, options_.cache_tokens ? pages : least);
  scheduler_.grow(cache_.num_pages());
  stats_.cache_tokens = cache_.num_pages() * kPageTokens;
  stats_.cache_bytes = cache_.num_pages() * page_bytes;
}

// Free memory may lie in pieces, and the cache needs one.
void Sampler::grow_cache(int64_t pages, int64_t least) {
  for (;; pages = std::max(least, pages * 3 / 4)) {
    try {
      cache_.grow(store_->decoder(), pages);
      return;
    } catch (const c10::OutOfMemoryError&) {
      if (pages <= least) throw;
      cut_short_ = true;
    }
  }
}

// A new runner must capture new graphs, so its limits only ever grow, and in coarse steps.
void Sampler::fit_runner() {
  const BurstLimits old = runner_ ? runner_->limits() : BurstLimits{};
  constexpr int64_t kStep = kLeastTablePages / 2;
  int64_t pages = (scheduler_.pages_for_longest() + kStep - 1) / kStep * kStep;
  int64_t rows = scheduler_.num_running() + scheduler_.num_waiting();
  if (options_.open) {
    pages = power_of_two_from(pages);
    rows = std::max(kLeastOpenRows, power_of_two_from(rows));
  }
  const BurstLimits limits{std::max(old.rows, bucket_for(std::min(options_.max_batch, rows))),
                           std::max({old.pages, pages, kLeastTablePages}), options_.burst_steps};
  if (limits != old) runner_.emplace(store_->decoder(), limits, options_.cuda_graphs);
}

// An answer from two sets of weights would have the log-probs of neither.
void Sampler::follow_weights() {
  if (store_version_ == store_->version()) return;
  TORCH_CHECK(options_.open,
              "generate: the weights were synced while sampling; sync between calls");
  store_version_ = store_->version();
  scheduler_.restart();
  scheduler_.grow(cache_.num_pages());
  for (auto& [id, slot] : slots_) {
    if (slot.answer.ending == Ending::kNone) slot.answer = {};
  }
}

void Sampler::skip_prefill() {
  skips_prefill_ = true;
  const Scope scope(store_->decoder());
  if (cache_.num_pages() > 0) cache_.fill(store_->decoder());
}

std::vector<int64_t> Sampler::step() {
  if (scheduler_.num_running() + scheduler_.num_waiting() == 0) return {};
  TORCH_CHECK(runner_ && cache_.num_pages() > 0, "Sampler: reserve() must come before step()");
  const Scope scope(store_->decoder());
  try {
    follow_weights();
    const Plan plan = scheduler_.next();
    for (const auto& [from, to] : plan.early_copies) cache_.copy_page(from, to);
    for (const std::vector<Prefill>& batch : plan.prefills) run_prefill(batch);
    for (const std::vector<Prefill>& batch : plan.chunks) run_prefill(batch);
    for (const auto& [from, to] : plan.late_copies) cache_.copy_page(from, to);
    stats_.steps += plan.steps;
    return decode_burst(plan);
  } catch (...) {
    clear();  // the scheduler no longer knows what the cache holds
    throw;
  }
}

void Sampler::run_prefill(std::span<const Prefill> batch) {
  if (skips_prefill_) return;
  const Decoder& decoder = store_->decoder();
  // A group's first prefill is from position 0, so chunks have no routes to add.
  const auto routes_of = [&](const Prefill& one) {
    return one.start == 0 ? slots_.at(one.sequence).prompt_routes.get() : nullptr;
  };
  int64_t tokens = 0;
  for (const Prefill& one : batch) tokens += std::ssize(one.tokens);
  stats_.prefill_tokens += tokens;
  const bool keep_routes = std::ranges::any_of(batch, routes_of);
  const at::Tensor experts = keep_routes ? allocate_routes(decoder, tokens) : at::Tensor();
  cache_.prefill(decoder, batch, options_.prefill_tokens, experts);
  if (!keep_routes) return;
  const at::Tensor routes = experts.cpu().transpose(0, 1);
  int64_t first = 0;
  for (const Prefill& one : batch) {
    if (at::Tensor* kept = routes_of(one)) *kept = routes.narrow(0, first, std::ssize(one.tokens));
    first += std::ssize(one.tokens);
  }
}

std::vector<int64_t> Sampler::decode_burst(const Plan& plan) {
  std::vector<BurstRow> rows;
  bool keep_routes = false;
  for (const int64_t id : plan.rows) {
    const Sequence& sequence = scheduler_.sequence(id);
    const Slot& slot = slots_.at(id);
    rows.push_back({sequence.tokens.back(), static_cast<int32_t>(sequence.position()),
                    static_cast<int32_t>(sequence.max_length - 2), slot.key, sequence.pages,
                    slot.sampling->params, slot.sampling->stops.tokens});
    keep_routes = keep_routes || slot.prompt_routes != nullptr;
  }
  runner_->keep_routes(keep_routes);
  const std::vector<BurstOutput> outputs = runner_->run(rows, plan.steps, cache_.bytes());
  std::vector<int64_t> ended;
  for (size_t row = 0; row < outputs.size(); ++row) {
    const int64_t id = plan.rows[row];
    record(id, outputs[row]);
    if (answer(id).ending == Ending::kNone) continue;
    scheduler_.remove(id);
    ended.push_back(id);
  }
  return ended;
}

// The device knows only some stop tokens, and no sequences, so a row may have run past its end.
void Sampler::record(int64_t id, const BurstOutput& output) {
  Slot& slot = slots_.at(id);
  Answer& answer = slot.answer;
  const Sequence& sequence = scheduler_.sequence(id);
  int64_t count = 0;
  for (; count < std::ssize(output.tokens) && answer.ending == Ending::kNone; ++count) {
    answer.tokens.push_back(output.tokens[count]);
    answer.log_probs.push_back(output.log_probs[count]);
    answer.entropy.push_back(output.entropy[count]);
    if (!std::isfinite(output.log_probs[count])) {
      answer.ending = Ending::kNotFinite;
    } else if (slot.sampling->stops.end(answer.tokens)) {
      answer.ending = Ending::kStop;
    } else if (count + 1 == sequence.steps_left()) {
      answer.ending = Ending::kLength;
    }
  }
  if (slot.prompt_routes) {
    if (answer.routes.empty() && sequence.prompt_length > 1) {
      answer.routes.push_back(slot.prompt_routes->narrow(0, 0, sequence.prompt_length - 1));
    }
    answer.routes.push_back(output.routes.narrow(0, 0, count));
  }
  scheduler_.append(id, output.tokens.first(count));
}

Answer Sampler::take(int64_t id) {
  Answer answer = std::move(slots_.at(id).answer);
  slots_.erase(id);
  if (answer.ending == Ending::kNone) scheduler_.remove(id);
  return answer;
}

void Sampler::clear() {
  slots_.clear();
  scheduler_ = Scheduler(limits_);
  scheduler_.grow(cache_.num_pages());
  store_version_ = store_->version();
  skips_prefill_ = false;
  stats_.steps = stats_.prefill_tokens = 0;
}

void Sampler::release() {
  scheduler_.drop_pages();
  cache_.release();
  cut_short_ = false;
}

SamplerStats Sampler::stats() const {
  SamplerStats all = stats_;
  all.preemptions = scheduler_.preemptions();
  return all;
}

}  // namespace minite
