// The decoder layer. Prefill, decoding and the learner all run this one definition, and differ only
// in how queries meet keys.
#pragma once

#include <functional>

#include "model/decoder.h"
#include "ops/attention/attention.h"

namespace minite {

// The residual stream is x + addend. The next norm does the addition, which saves a pass.
struct Hidden {
  at::Tensor x{};
  at::Tensor addend{};  // undefined before the first layer
};

// From the fused q/k/v projection to BF16 [rows, heads, head_dim].
using Attend = std::function<at::Tensor(const QkvInput&)>;

// The steps that a backward pass reads. Each Prepared has its values but not the GEMM's operand.
struct LayerSteps {
  Prepared attention_input{};
  QkvInput qkv{};
  Prepared attention_output{};
  Prepared mlp_input{};
  at::Tensor gate_up{};
  Prepared mlp_output{};
  // With post-norms, what they normalise:
  at::Tensor attention_branch{};
  at::Tensor mlp_branch{};
  // In a mixture of experts:
  at::Tensor router_logits{};
  Routing routing{};
  at::Tensor expert_outputs{};
};

enum class Keep : uint8_t {
  kInput,      // the layer's input, from which the steps can be computed again
  kAttention,  // that, and the steps from attention's output to the residual stream
  kSteps,      // every step
  kStepsOnly,  // every step, and no output
};

constexpr bool keeps_all_steps(Keep keep) { return keep >= Keep::kSteps; }

struct LayerResult {
  Hidden output{};
  at::Tensor input{};  // x + addend
  LayerSteps steps{};
  at::Tensor experts{};  // int32 [rows, top_k]: the router's own choices, even under replay
};

Hidden embed_tokens(const Decoder& decoder, const at::Tensor& tokens, const at::Tensor& positions);

// `replayed`, int32 [rows, top_k], takes the place of the router's choices if it is defined.
// `earlier` is what a run on the same input has kept, which is not computed again.
LayerResult run_layer(const Decoder& decoder, const Layer& layer, const Hidden& input,
                      const at::Tensor& positions, const Attend& attend, Keep keep = Keep::kInput,
                      const at::Tensor& replayed = {}, const LayerSteps& earlier = {});

// The first steps of run_layer, which are all that the last layer of a prefill needs.
QkvInput project_qkv(const Decoder& decoder, const Layer& layer, const Hidden& input,
                     const at::Tensor& positions);

// The final norm: the head's input.
Prepared final_norm(const Decoder& decoder, const Hidden& input);

}  // namespace minite
