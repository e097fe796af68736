// TRIAGE's two parts. Tensors are [responses, tokens], but for `advantages`, which is
// [responses, 1]. `valid` is Boolean, and gaps are zero where it is false.
#pragma once

#include <ATen/core/Tensor.h>

namespace minite::objective {

// Token weights that turn down negative updates where the learner is already far below the sampler.
at::Tensor gate_weights(const at::Tensor& gap, const at::Tensor& advantages,
                        const at::Tensor& valid, int64_t segment);

// Each segment's penalty, which pulls sunken segments of good responses back up to the sampler.
at::Tensor repair_penalties(const at::Tensor& live_gap, const at::Tensor& advantages,
                            const at::Tensor& valid, int64_t segment);

// How many segments hold a valid token.
at::Tensor count_segments(const at::Tensor& valid, int64_t segment);

}  // namespace minite::objective
