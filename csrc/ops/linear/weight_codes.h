// From a weight to NVFP4 or FP8: which rows share an outer scale, and how the values round. The
// packed store, the sharded sync, export and the drop-in layers all come here, and so hold the same
// bits.
//
// A weight is dense BF16: [n, k] with all the layers of one GEMM stacked by rows, or [experts, n,
// k].
#pragma once

#include <span>

#include "ops/linear/quantize.h"
#include "recipe/recipe.h"

namespace minite {

struct WeightCodes {
  Codes codes;             // one expert after another
  at::Tensor amax;         // as weight_amax gives it
  at::Tensor multipliers;  // for each amax: what turns code * block scale into a value
};

// The amax behind each outer scale, in FP32. It broadcasts over the weight's rows: [1] or
// [experts, 1], or with weight_outer=row [n] or [experts, n].
at::Tensor weight_amax(const Engine& engine, const LinearPolicy& policy, const at::Tensor& weight);

// For callers that hold a weight in pieces, of any float type: the amax [1] of the pieces' BF16
// rounding, of which quantize_weight needs the largest over the whole weight. Undefined if each row
// or expert has its own scale, so that there is nothing to agree on.
at::Tensor shared_amax(const LinearPolicy& policy, std::span<const at::Tensor> pieces);

// With `agreed`, the whole weight's amax, `weight` may be only some rows or columns. With
// `feedback` (see format/feedback.h), which experts share, values round for the error in the
// layer's output. 2D blocks take none, as their rows cannot choose scales apart, and FP8 always
// rounds to nearest.
WeightCodes quantize_weight(const Engine& engine, const LinearPolicy& policy,
                            const at::Tensor& weight, const at::Tensor& agreed = {},
                            const at::Tensor& feedback = {});

// FP32 [rows, k]: the values that `codes` stand for. `amax` is as amax_by_row gives it.
at::Tensor dequantize_weight(const LinearPolicy& policy, const Codes& codes,
                             const at::Tensor& amax);

// An amax of `weight` as the format's kernels take it: [1], or one for each row.
at::Tensor amax_by_row(const at::Tensor& amax, const at::Tensor& weight);

}  // namespace minite
