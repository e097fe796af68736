#include "objective/advantages.h"

namespace minite::objective {
namespace {

constexpr double kStdFloor = 1e-6;
constexpr double kLongQuantile = 0.7;
constexpr double kDampingPower = 0.25;
constexpr double kLeastDamping = 0.7;

}  // namespace

at::Tensor group_advantages(const at::Tensor& rewards, Estimator estimator) {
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
  if (estimator == Estimator::kDrGrpo) return centred.to(at::kFloat);
  const int64_t others = std::max<int64_t>(rewards.size(1) - 1, 1);
  if (estimator == Estimator::kRloo) return centred.mul(rewards.size(1)).div(others).to(at::kFloat);
  const at::Tensor spread = centred.square().sum(1, true).div(others).sqrt();
  return centred.div(spread.add(kStdFloor)).to(at::kFloat);
}

at::Tensor balance_lengths(const at::Tensor& advantages, const at::Tensor& lengths,
                           const at::Tensor& update_lengths) {
  TORCH_CHECK_VALUE(advantages.dim() == 2 && lengths.sizes() == advantages.sizes(),
                    "group_advantages: lengths must have the shape of rewards, ",
                    advantages.sizes(), ", got ", lengths.sizes());
  if (advantages.numel() == 0) return advantages;
  const at::Tensor sizes = lengths.to(advantages.device(), at::kDouble).clamp_min(1);
  const at::Tensor long_length = update_lengths.to(sizes.options()).quantile(kLongQuantile);
  const at::Tensor damping = long_length.div(sizes).pow(kDampingPower).clamp(kLeastDamping, 1);
  const at::Tensor damped = damping.where(advantages.lt(0), 1).mul(advantages);
  return damped.sub(damped.mean(1, /*keepdim=*/true)).to(at::kFloat);
}

}  // namespace minite::objective
