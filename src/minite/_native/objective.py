"""The entry points of csrc/objective. They are made of ATen calls, so autograd comes with them."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from minite._native import ops


class LossSettings(NamedTuple):
    """Every loss option by name, with no value left open."""

    choices: Mapping[str, str]
    numbers: Mapping[str, float]


class Rollouts(NamedTuple):
    """What is known before the update. All but `advantages` are [responses, tokens]."""

    old_log_probs: Tensor
    sampler_log_probs: Tensor
    advantages: Tensor
    mask: Tensor


def group_advantages(*, rewards: Tensor, settings: LossSettings) -> Tensor:
    return ops.group_advantages(rewards, settings.choices)


def balance_lengths(*, advantages: Tensor, lengths: Tensor, update_lengths: Tensor) -> Tensor:
    return ops.balance_lengths(advantages, lengths, update_lengths)


def policy_loss(
    *,
    log_probs: Tensor,
    entropy: Tensor | None,
    rollouts: Rollouts,
    settings: LossSettings,
    normalizers: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and the numbers of clipped tokens, gated tokens and repaired segments."""
    return ops.policy_loss(log_probs, entropy, *rollouts, *settings, normalizers)


def loss_normalizers(*, rollouts: Rollouts, settings: LossSettings) -> Tensor:
    return ops.loss_normalizers(*rollouts, *settings)


def token_weights(*, rollouts: Rollouts, settings: LossSettings) -> Tensor:
    return ops.token_weights(*rollouts, *settings)


def kl_penalty(*, log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    return ops.kl_penalty(log_probs, reference_log_probs)


def teacher_penalty(*, log_probs: Tensor, teacher_log_probs: Tensor) -> Tensor:
    return ops.teacher_penalty(log_probs, teacher_log_probs)


def gap_statistics(
    *,
    gap: Tensor,
    mask: Tensor | None,
    lengths: Tensor,
    advantages: Tensor,
    tail_threshold: float | None,
) -> dict[str, float]:
    return ops.gap_statistics(gap, mask, lengths, advantages, tail_threshold)
