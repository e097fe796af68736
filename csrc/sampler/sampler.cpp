#include "sampler/sampler.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "model/inference.h"

namespace minite {
namespace {

// The rest is for prefill's activations and the logits.
constexpr double kCacheShareOfFreeMemory = 0.8;
constexpr int64_t kLargestOption = int64_t{1} << 30;
constexpr int64_t kLongestBurst = 1024;

void check_option(const char* name, int64_t value, int64_t largest = kLargestOption) {
  TORCH_CHECK_VALUE(value >= 1 && value <= largest, "Sampler: ", name, " must be from 1 to ",
                    largest, ", got ", value);
}

// Buffers outlive a call, so they must not be inference tensors: a later call could not write them.
struct Scope {
  explicit Scope(const Decoder& decoder) : device(decoder.engine.device) {}

  c10::DeviceGuard device;
  c10::InferenceMode normal_tensors{false};
  c10::NoGradGuard no_grad;
};

template <typename T>
void extend(std::vector<T>& values, std::span<const T> more) {
  values.insert(values.end(), more.begin(), more.end());
}

}  // namespace

Sampler::Sampler(c10::intrusive_ptr<PackedStore> store, const SamplerOptions& options)
    : store_(std::move(store)), options_(options) {
  if (options.cache_tokens) check_option("cache_tokens", *options.cache_tokens);
  check_option("max_batch", options.max_batch);
  check_option("prefill_tokens", options.prefill_tokens);
  check_option("burst_steps", options.burst_steps, kLongestBurst);
}

void Sampler::start(const JobArguments& arguments, int64_t free_bytes) {
  progress_.reset();
  const Decoder& decoder = store_->decoder();
  const Scope scope(decoder);
  Job job = make_job(arguments, decoder.config);
  if (!job.requests.empty()) {
    cache_.resize(decoder, choose_cache_pages(job, free_bytes));
    fit_runner(job);
    runner_->set_sampling(job.params, job.stop_tokens);
  }
  const int64_t pages = cache_.num_pages();
  stats_ = {.cache_tokens = pages * kPageTokens,
            .cache_bytes = pages * KvCache::page_bytes(decoder)};
  progress_.emplace(Progress{
      Scheduler(job.requests,
                {pages, options_.max_batch, options_.prefill_tokens, options_.burst_steps}),
      job.keys, std::vector<Answer>(job.keys.size()), store_->version()});
}

int64_t Sampler::choose_cache_pages(const Job& job, int64_t free_bytes) const {
  const int64_t least = pages_for_longest(job.requests);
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
  // Never below the last size: the same size tends to get the same address, which keeps the graphs.
  return std::min(affordable, std::max(pages_for_all(job.requests, options_.max_batch),
                                       pages_for(stats_.cache_tokens)));
}

// A new runner must capture new graphs, so its limits only ever grow, and in coarse steps.
void Sampler::fit_runner(const Job& job) {
  const BurstLimits old = runner_ ? runner_->limits() : BurstLimits{};
  constexpr int64_t kStep = kLeastTablePages / 2;
  const int64_t pages = (pages_for_longest(job.requests) + kStep - 1) / kStep * kStep;
  const int64_t rows = bucket_for(std::min(options_.max_batch, std::ssize(job.keys)));
  const BurstLimits limits{std::max(old.rows, rows), std::max({old.pages, pages, kLeastTablePages}),
                           options_.burst_steps};
  if (limits != old) runner_.emplace(store_->decoder(), limits, options_.cuda_graphs);
}

Sampler::Progress& Sampler::progress() {
  TORCH_CHECK(progress_, "Sampler: no job is running");
  TORCH_CHECK(progress_->store_version == store_->version(),
              "generate: the weights were synced while sampling; sync between calls");
  return *progress_;
}

void Sampler::skip_prefill() {
  progress().prefill = false;
  const Scope scope(store_->decoder());
  if (cache_.num_pages() > 0) cache_.fill(store_->decoder());
}

void Sampler::keep_routes() {
  TORCH_CHECK_VALUE(store_->decoder().config.num_sparse() > 0,
                    "generate: keep_routes needs a model with experts, and this one has none");
  progress().keep_routes = true;
}

bool Sampler::advance() {
  Progress& job = progress();
  if (job.scheduler.done()) return false;
  const Decoder& decoder = store_->decoder();
  const Scope scope(decoder);
  try {
    Plan plan = job.scheduler.next();
    if (!job.prefill) plan.prefill_batches.clear();
    for (const std::vector<Prefill>& batch : plan.prefill_batches) run_prefill(batch, job);
    for (size_t i = 0; i < plan.copy_from.size(); ++i) {
      cache_.copy_page(plan.copy_from[i], plan.copy_to[i]);
    }
    decode_burst(plan, job);
    stats_.steps += plan.steps;
    stats_.preemptions = job.scheduler.preemptions();
  } catch (...) {
    progress_.reset();  // the scheduler no longer knows what the cache holds
    throw;
  }
  return !job.scheduler.done();
}

void Sampler::run_prefill(std::span<const Prefill> batch, Progress& job) {
  const Decoder& decoder = store_->decoder();
  int64_t tokens = 0;
  for (const Prefill& one : batch) tokens += std::ssize(one.tokens);
  stats_.prefill_tokens += tokens;
  const at::Tensor experts = job.keep_routes ? allocate_routes(decoder, tokens) : at::Tensor();
  cache_.prefill(decoder, batch, experts);
  if (!job.keep_routes) return;
  const at::Tensor routes = experts.cpu().transpose(0, 1);
  int64_t first = 0;
  for (const Prefill& one : batch) {
    job.prompt_routes[one.request] = routes.narrow(0, first, std::ssize(one.tokens));
    first += std::ssize(one.tokens);
  }
}

void Sampler::decode_burst(const Plan& plan, Progress& job) {
  std::vector<BurstRow> rows;
  for (const int64_t index : plan.rows) {
    const Sequence& sequence = job.scheduler.sequences()[index];
    rows.push_back({sequence.tokens.back(), static_cast<int32_t>(sequence.position()),
                    static_cast<int32_t>(sequence.max_length - 2), job.keys[index],
                    sequence.pages});
  }
  runner_->keep_routes(job.keep_routes);
  const std::vector<BurstOutput> outputs = runner_->run(rows, plan.steps, cache_.bytes());
  for (size_t row = 0; row < outputs.size(); ++row) {
    const BurstOutput& output = outputs[row];
    const int64_t index = plan.rows[row];
    Answer& answer = job.answers[index];
    if (job.keep_routes) {
      const Sequence& sequence = job.scheduler.sequences()[index];
      if (answer.routes.empty() && sequence.prompt_length > 1) {
        answer.routes.push_back(
            job.prompt_routes.at(sequence.request).narrow(0, 0, sequence.prompt_length - 1));
      }
      answer.routes.push_back(output.routes);
    }
    extend(answer.tokens, output.tokens);
    extend(answer.log_probs, output.log_probs);
    extend(answer.entropy, output.entropy);
    TORCH_CHECK_VALUE(
        std::isfinite(answer.log_probs.back()), "generate: token ", answer.tokens.size() - 1,
        " of an answer to prompt ", job.scheduler.sequences()[index].request, " has log-prob ",
        answer.log_probs.back(), "; the weights are not finite, or the temperature is too small");
    job.scheduler.append(index, output.tokens, output.finished);
  }
}

std::vector<Answer> Sampler::finish() {
  TORCH_CHECK(progress().scheduler.done(), "Sampler: the job has work left");
  std::vector<Answer> answers = std::move(progress_->answers);
  progress_.reset();
  return answers;
}

void Sampler::release() {
  progress_.reset();
  cache_.release();
}

}  // namespace minite
