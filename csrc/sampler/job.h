// Requests that join the sampler together: as the caller gives them, and once checked.
#pragma once

#include "model/decoder.h"
#include "sampler/scheduler.h"
#include "sampler/stops.h"

namespace minite {

struct JobArguments {
  std::vector<std::vector<int64_t>> prompts;
  int64_t samples_per_prompt = 1;
  std::vector<int64_t> max_new_tokens;  // one for each sample
  double temperature = 1;
  double top_p = 1;
  int64_t top_k = 0;
  int64_t seed = 0;
  std::vector<int64_t> request_ids;  // one for each prompt
  int64_t first_sample = 0;          // the place in its group of each prompt's first answer
  std::vector<int64_t> stop_tokens;
  std::vector<std::vector<int64_t>> stop_sequences;
  bool keep_routes = false;
};

struct Sampling {
  SamplingParams params;
  Stops stops;
};

struct Job {
  std::vector<Request> requests;
  std::vector<uint64_t> keys;  // for each sample's random draws
  Sampling sampling;
  int64_t longest = 0;  // prompt and answer, in tokens
};

// Bad input is a ValueError. Answers are cut short where the model's positions end.
Job make_job(const JobArguments& arguments, const DecoderConfig& config);

}  // namespace minite
