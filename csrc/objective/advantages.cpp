#include "objective/advantages.h"

namespace minite::objective {
namespace {

constexpr double kStdFloor = 1e-6;

}  // namespace

at::Tensor group_advantages(const at::Tensor& rewards) {
  TORCH_CHECK_VALUE(rewards.dim() == 2 && rewards.size(1) > 0,
                    "group_advantages: rewards must be [prompts, responses], got shape ",
                    rewards.sizes());
  at::Tensor centred = rewards.detach().to(at::kDouble);
  TORCH_CHECK_VALUE(centred.isfinite().all().item<bool>(),
                    "group_advantages: rewards must be finite");
  // The mean of equal numbers can round away from them, and the division would blow that up.
  // Differences from the first reward are exactly zero.
  centred = centred.sub(centred.narrow(1, 0, 1));
  centred = centred.sub(centred.mean(1, /*keepdim=*/true));
  const int64_t degrees_of_freedom = std::max<int64_t>(rewards.size(1) - 1, 1);
  const at::Tensor spread = centred.square().sum(1, true).div(degrees_of_freedom).sqrt();
  return centred.div(spread.add(kStdFloor)).to(at::kFloat);
}

}  // namespace minite::objective
