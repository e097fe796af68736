// The objective as torch operators. They are made of ATen calls, so autograd comes with them.
#include <torch/library.h>

#include <initializer_list>
#include <string_view>

#include "objective/advantages.h"
#include "objective/gap_statistics.h"
#include "objective/policy_loss.h"

namespace minite::objective {
namespace {

using Names = c10::Dict<std::string, std::string>;
using Numbers = c10::Dict<std::string, double>;

// `choices` are in the order of the enumerators.
template <typename Enum>
Enum choose(const Names& names, const std::string& key,
            std::initializer_list<std::string_view> choices) {
  const std::string name = names.at(key);
  const auto* found = std::find(choices.begin(), choices.end(), name);
  TORCH_CHECK_VALUE(found != choices.end(), "loss option ", key, " must be one of ",
                    c10::Join(", ", choices), ", got '", name, "'");
  return static_cast<Enum>(found - choices.begin());
}

LossOptions read_options(const Names& names, const Numbers& numbers) {
  return {
      .correction =
          choose<Correction>(names, "correction", {"none", "tis", "icepop", "masked_is", "triage"}),
      .ratio = choose<Ratio>(names, "ratio", {"token", "gspo", "cispo"}),
      .reduction = choose<Reduction>(names, "reduction", {"token", "response", "fixed"}),
      .fixed_length = numbers.at("fixed_length"),
      .clip = {1 - numbers.at("clip_low"), 1 + numbers.at("clip_high")},
      .dual_clip = numbers.at("dual_clip"),
      .entropy_weight = numbers.at("entropy_weight"),
      .weight_level = choose<Level>(names, "weight_level", {"token", "sequence", "geometric"}),
      .weight_bounds = {numbers.at("weight_low"), numbers.at("weight_high")},
      .veto = numbers.at("veto"),
      .gate = numbers.at("gate") != 0,
      .gate_segment = static_cast<int64_t>(numbers.at("gate_segment")),
      .gate_scope = choose<GateScope>(names, "gate_scope", {"q3", "whole"}),
      .repair_weight = numbers.at("repair") != 0 ? numbers.at("repair_weight") : 0,
      .repair_segment = static_cast<int64_t>(numbers.at("repair_segment")),
      .repair_scope = choose<RepairScope>(names, "repair_scope", {"adv_positive", "whole", "q2"}),
  };
}

at::Tensor advantages_op(const at::Tensor& rewards, const Names& names) {
  return group_advantages(rewards,
                          choose<Estimator>(names, "advantage", {"grpo", "dr_grpo", "rloo"}));
}

at::Tensor normalizers_op(const at::Tensor& old_log_probs, const at::Tensor& sampler_log_probs,
                          const at::Tensor& advantages, const at::Tensor& mask, const Names& names,
                          const Numbers& numbers) {
  return loss_normalizers({old_log_probs, sampler_log_probs, advantages, mask},
                          read_options(names, numbers));
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> policy_loss_op(
    const at::Tensor& log_probs, const std::optional<at::Tensor>& entropy,
    const at::Tensor& old_log_probs, const at::Tensor& sampler_log_probs,
    const at::Tensor& advantages, const at::Tensor& mask, const Names& names,
    const Numbers& numbers, const std::optional<at::Tensor>& normalizers) {
  const Loss result = policy_loss({log_probs, entropy.value_or(at::Tensor())},
                                  {old_log_probs, sampler_log_probs, advantages, mask},
                                  read_options(names, numbers), normalizers);
  return {result.loss, result.clipped_tokens, result.gated_tokens, result.repaired_segments};
}

at::Tensor token_weights_op(const at::Tensor& old_log_probs, const at::Tensor& sampler_log_probs,
                            const at::Tensor& advantages, const at::Tensor& mask,
                            const Names& names, const Numbers& numbers) {
  return token_weights({old_log_probs, sampler_log_probs, advantages, mask},
                       read_options(names, numbers));
}

Numbers gap_statistics_op(const at::Tensor& gap, const std::optional<at::Tensor>& mask,
                          const at::Tensor& lengths, const at::Tensor& advantages,
                          std::optional<double> tail_threshold) {
  Numbers figures;
  for (const auto& [name, value] :
       gap_statistics({gap, mask, lengths, advantages}, tail_threshold)) {
    figures.insert(name, value);
  }
  return figures;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(minite, library) {
  library.def("group_advantages", &advantages_op);
  library.def("balance_lengths", &balance_lengths);
  library.def("loss_normalizers", &normalizers_op);
  library.def("policy_loss", &policy_loss_op);
  library.def("token_weights", &token_weights_op);
  library.def("kl_penalty", &kl_penalty);
  library.def("teacher_penalty", &teacher_penalty);
  library.def("gap_statistics", &gap_statistics_op);
}

}  // namespace minite::objective
