// TRIAGE's two parts. Tensors are [responses, tokens], but for `advantages`, which is
// [responses, 1]. `valid` is Boolean, and gaps are zero where it is false.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace minite::objective {

// In a gated segment: the tokens with a negative gap, or all.
enum class GateScope : uint8_t { kQ3, kWhole };

// Responses with a positive advantage, all responses, or the former's tokens with a negative gap.
enum class RepairScope : uint8_t { kAdvPositive, kWhole, kQ2 };

// Token weights that turn down negative updates where the learner is already far below the sampler.
at::Tensor gate_weights(const at::Tensor& gap, const at::Tensor& advantages,
                        const at::Tensor& valid, int64_t segment, GateScope scope);

// Each segment's penalty, which pulls sunken segments of good responses back up to the sampler.
at::Tensor repair_penalties(const at::Tensor& live_gap, const at::Tensor& advantages,
                            const at::Tensor& valid, int64_t segment, RepairScope scope);

// How many segments hold a valid token.
at::Tensor count_segments(const at::Tensor& valid, int64_t segment);

}  // namespace minite::objective
