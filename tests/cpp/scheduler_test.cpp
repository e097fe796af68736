// Runs the scheduler against a toy cache that stores token ids, and a toy model that reads them
// all.
#include "sampler/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace minite {
namespace {

using Tokens = std::vector<int32_t>;

// Token 0 stops an answer.
int32_t toy_model(const Tokens& context, int64_t sample) {
  auto state = static_cast<uint64_t>(sample) + 1;
  for (const int32_t token : context) state = state * 1000003 + token + (state >> 29);
  return static_cast<int32_t>(state % 151);
}

std::vector<Tokens> decode_one_by_one(const std::vector<Request>& requests) {
  std::vector<Tokens> all;
  for (const Request& request : requests) {
    for (int64_t sample = 0; sample < std::ssize(request.max_new_tokens); ++sample) {
      Tokens& tokens = all.emplace_back(request.prompt);
      for (int64_t i = 0; i < request.max_new_tokens[sample]; ++i) {
        tokens.push_back(toy_model(tokens, sample));
        if (tokens.back() == 0) break;
      }
    }
  }
  return all;
}

class ToyRun {
 public:
  ToyRun(const std::vector<Request>& requests, SchedulerLimits limits)
      : scheduler(requests, limits), limits_(limits), cache_(limits.num_pages * kPageTokens, -1) {
    while (!scheduler.done()) {
      const Plan plan = scheduler.next();
      EXPECT_LE(std::ssize(plan.rows), limits.max_batch);
      EXPECT_TRUE(plan.steps >= 1 && plan.steps <= limits.burst_steps);
      bursts.push_back(plan.steps);
      for (const auto& batch : plan.prefill_batches) prefill(batch);
      copy_pages(plan);
      decode(plan);
    }
  }

  [[nodiscard]] std::vector<Tokens> tokens() const {
    std::vector<Tokens> all;
    for (const Sequence& sequence : scheduler.sequences()) all.push_back(sequence.tokens);
    return all;
  }

  Scheduler scheduler;
  int64_t prefilled_tokens = 0;
  std::vector<int64_t> bursts;

 private:
  int32_t& slot(const Tokens& pages, int64_t position) {
    return cache_.at(pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens);
  }

  void prefill(const std::vector<Prefill>& batch) {
    int64_t total = 0;
    for (const Prefill& one : batch) {
      for (int64_t i = 0; i < std::ssize(one.tokens); ++i) slot(one.pages, i) = one.tokens[i];
      total += std::ssize(one.tokens);
    }
    EXPECT_TRUE(batch.size() == 1 || total <= limits_.prefill_tokens);
    prefilled_tokens += total;
  }

  // All reads come before all writes, as in the real cache.
  void copy_pages(const Plan& plan) {
    const Tokens before = cache_;
    for (size_t i = 0; i < plan.copy_from.size(); ++i) {
      std::copy_n(before.begin() + plan.copy_from[i] * kPageTokens, kPageTokens,
                  cache_.begin() + plan.copy_to[i] * kPageTokens);
    }
  }

  void decode(const Plan& plan) {
    for (const int64_t index : plan.rows) {
      const Sequence& sequence = scheduler.sequences()[index];
      Tokens made;
      bool finished = false;
      for (int64_t step = 0; step < plan.steps && !finished; ++step) {
        const int64_t position = sequence.position() + step;
        slot(sequence.pages, position) = made.empty() ? sequence.tokens.back() : made.back();
        Tokens context;
        for (int64_t i = 0; i <= position; ++i) context.push_back(slot(sequence.pages, i));
        made.push_back(toy_model(context, sequence.sample));
        finished = made.back() == 0 || step + 1 == sequence.steps_left();
      }
      scheduler.append(index, made, finished);
    }
  }

  SchedulerLimits limits_;
  Tokens cache_;
};

int64_t between(std::mt19937& random, int64_t low, int64_t high) {
  return std::uniform_int_distribution<int64_t>(low, high)(random);
}

std::vector<Request> random_requests(std::mt19937& random) {
  std::vector<Request> requests(between(random, 1, 6));
  for (Request& request : requests) {
    // Half of the prompts end at or beside a page border.
    request.prompt.resize(between(random, 0, 1) == 0
                              ? between(random, 1, 200)
                              : between(random, 0, 2) * kPageTokens + between(random, 1, 2));
    for (int32_t& token : request.prompt) token = static_cast<int32_t>(between(random, 1, 150));
    request.max_new_tokens.resize(between(random, 1, 5));
    for (int64_t& count : request.max_new_tokens) count = between(random, 1, 200);
  }
  return requests;
}

TEST(Scheduler, AnyLimitsAndOrderGiveTheSameAnswersAndLeakNoPage) {
  int64_t preemptions = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<Request> requests = random_requests(random);
    const SchedulerLimits limits{pages_for_longest(requests) + between(random, 0, seed % 12),
                                 between(random, 1, 20), between(random, 1, 400),
                                 between(random, 1, 100)};
    for (int order = 0; order < 2; ++order) {
      const ToyRun run(requests, limits);
      ASSERT_EQ(run.tokens(), decode_one_by_one(requests));
      ASSERT_EQ(run.scheduler.free_pages(), limits.num_pages);
      preemptions += run.scheduler.preemptions();
      std::ranges::shuffle(requests, random);
    }
  }
  EXPECT_GT(preemptions, 100);
}

TEST(Scheduler, AFullSizeCacheComputesEachPromptOnce) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::vector<Request> requests = random_requests(random);
    const int64_t max_batch = between(random, 1, 30);
    const ToyRun run(requests, {pages_for_all(requests, max_batch), max_batch, 256, 16});
    int64_t prompt_tokens = 0;
    for (const Request& request : requests) prompt_tokens += std::ssize(request.prompt) - 1;
    ASSERT_EQ(run.prefilled_tokens, prompt_tokens);
    ASSERT_EQ(run.scheduler.preemptions(), 0);
    ASSERT_EQ(run.tokens(), decode_one_by_one(requests));
  }
}

TEST(Scheduler, SamplesShareTheFullPagesOfTheirPrompt) {
  const std::vector<Request> requests{{Tokens(10 * kPageTokens + 5, 1), {8, 8, 8, 8}}};
  EXPECT_EQ(pages_for_all(requests, 4), 14);
  EXPECT_EQ(Scheduler(requests, {14, 4, 4096, 16}).next().rows.size(), 4U);
}

TEST(Scheduler, ABurstEndsWhenARowOpensOrTheBucketShrinks) {
  const std::vector<Request> requests{{{1}, {2, 5, 9, 30}}};
  EXPECT_EQ(Scheduler(requests, {4, 3, 64, 16}).next().steps, 2);
  EXPECT_EQ(Scheduler(requests, {4, 4, 64, 16}).next().steps, 5);
}

TEST(Scheduler, BucketsHoldTheirRowsWithLittlePadding) {
  for (int64_t rows = 1; rows <= 1024; ++rows) {
    const int64_t bucket = bucket_for(rows);
    EXPECT_TRUE(bucket >= rows && bucket < 2 * rows) << rows;
    EXPECT_EQ(bucket_for(bucket), bucket);
  }
}

}  // namespace
}  // namespace minite
