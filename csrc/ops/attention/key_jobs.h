// Attention's gradient on a back end's own kernel.
#pragma once

#include <span>

#include "ops/attention/ragged_sequences.h"

namespace minite {

// int32 [jobs, 4], each a KeyJob. Sequences with a prefix must follow it, with no other between.
at::Tensor plan_key_jobs(std::span<const RaggedSequence> sequences, c10::Device device);

Heads run_key_jobs(const Engine& engine, const AttentionBackwardInput& input,
                   const at::Tensor& jobs);

}  // namespace minite
