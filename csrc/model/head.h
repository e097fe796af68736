// Log-probs from the residual stream, a chunk of rows at a time: at most two have logits at once.
#pragma once

#include "model/gradients.h"
#include "model/layer.h"

namespace minite {

struct HeadResult {
  at::Tensor log_probs{};  // FP32 [rows]
  at::Tensor entropy{};
  // The rest is for the backward pass.
  at::Tensor log_sum_exp{};
  Prepared input{};
  // Of each chunk, though only the last two are kept. The first backward pass uses them up.
  mutable std::vector<at::Tensor> logits{};
};

struct Targets {
  at::Tensor tokens;  // int32 [rows]
  float temperature;
};

HeadResult run_head(const Decoder& decoder, const Hidden& input, const Targets& targets,
                    bool for_backward);

// FP32 [rows].
struct HeadGradients {
  at::Tensor log_probs;
  at::Tensor entropy{};  // optional
};

// The gradient of the residual stream.
at::Tensor head_backward(const Decoder& decoder, const HeadResult& saved, const Targets& targets,
                         const HeadGradients& given, BlockGradients& gradients);

// The same, from the gradient of the head's input.
at::Tensor final_norm_backward(const Decoder& decoder, const Prepared& normed,
                               const at::Tensor& grad_values, BlockGradients& gradients);

}  // namespace minite
