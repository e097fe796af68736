#include "sampler/job.h"

#include <algorithm>
#include <set>

namespace minite {
namespace {

SamplingParams sampling_params(const JobArguments& arguments, int64_t vocab) {
  const auto temperature = static_cast<float>(arguments.temperature);
  const auto top_p = static_cast<float>(arguments.top_p);
  TORCH_CHECK_VALUE(arguments.temperature == 0 || (temperature > 0 && std::isnormal(temperature)),
                    "generate: temperature must be a positive float32, or 0 for greedy, got ",
                    arguments.temperature);
  TORCH_CHECK_VALUE(top_p > 0 && top_p <= 1, "generate: top_p must be in (0, 1], got ",
                    arguments.top_p);
  TORCH_CHECK_VALUE(arguments.top_k >= 0,
                    "generate: top_k must be positive, or 0 to keep all tokens, got ",
                    arguments.top_k);
  return {temperature, top_p, static_cast<int32_t>(arguments.top_k < vocab ? arguments.top_k : 0)};
}

std::vector<int32_t> checked_tokens(const std::vector<int64_t>& tokens, const std::string& name,
                                    int64_t vocab) {
  for (const int64_t token : tokens) {
    TORCH_CHECK_VALUE(token >= 0 && token < vocab, "generate: ", name, " holds token ", token,
                      ", but the model's ids run from 0 to ", vocab - 1);
  }
  return {tokens.begin(), tokens.end()};
}

Stops checked_stops(const JobArguments& arguments, int64_t vocab) {
  const std::vector<int32_t> tokens = checked_tokens(arguments.stop_tokens, "stop_tokens", vocab);
  const std::set<int32_t> distinct(tokens.begin(), tokens.end());
  Stops stops{{distinct.begin(), distinct.end()}, {}};
  for (const std::vector<int64_t>& sequence : arguments.stop_sequences) {
    TORCH_CHECK_VALUE(!sequence.empty(), "generate: stop_sequences holds an empty sequence");
    stops.sequences.push_back(checked_tokens(sequence, "stop_sequences", vocab));
  }
  return stops;
}

}  // namespace

Job make_job(const JobArguments& arguments, const DecoderConfig& config) {
  const int64_t prompts = std::ssize(arguments.prompts);
  const int64_t n = arguments.samples_per_prompt;
  const int64_t limits = std::ssize(arguments.max_new_tokens);
  TORCH_CHECK_VALUE(n >= 1, "generate: n must be at least 1, got ", n);
  TORCH_CHECK_VALUE(limits % n == 0 && limits / n == prompts,
                    "generate: max_new_tokens must be one number, or one for each of the ", prompts,
                    " x ", n, " samples, got ", limits);
  TORCH_CHECK_VALUE(std::ssize(arguments.request_ids) == prompts,
                    "generate: request_ids must have one id for each of the ", prompts,
                    " prompts, got ", arguments.request_ids.size());
  TORCH_CHECK_VALUE(!arguments.keep_routes || config.num_sparse() > 0,
                    "generate: keep_routes needs a model with experts, and this one has none");

  Job job;
  job.sampling = {sampling_params(arguments, config.vocab), checked_stops(arguments, config.vocab)};

  const uint64_t seed_key = draw_bits(0, arguments.seed);
  for (int64_t index = 0; index < prompts; ++index) {
    const std::string name = "prompt " + std::to_string(index);
    const int64_t length = std::ssize(arguments.prompts[index]);
    TORCH_CHECK_VALUE(length > 0, "generate: ", name, " is empty; it needs at least one token");
    TORCH_CHECK_VALUE(length < config.max_positions, "generate: ", name, " has ", length,
                      " tokens, but the model allows ", config.max_positions,
                      " for prompt and answer together; shorten it");
    Request& request = job.requests.emplace_back();
    request.prompt = checked_tokens(arguments.prompts[index], name, config.vocab);
    for (int64_t sample = 0; sample < n; ++sample) {
      const int64_t limit = arguments.max_new_tokens[index * n + sample];
      TORCH_CHECK_VALUE(limit >= 1, "generate: max_new_tokens must be at least 1, got ", limit);
      request.max_new_tokens.push_back(std::min(limit, config.max_positions - length));
      job.longest = std::max(job.longest, length + request.max_new_tokens.back());
      job.keys.push_back(draw_bits(draw_bits(seed_key, arguments.request_ids[index]),
                                   arguments.first_sample + sample));
    }
  }
  return job;
}

}  // namespace minite
