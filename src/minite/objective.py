"""Advantages, policy losses and gap statistics. docs/losses.md has the formulas."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from minite._native import objective as native
from minite.support.errors import InputError
from minite.support.options import section, setting

Level = Literal["token", "sequence", "geometric"]

_FROM_ZERO = {"ge": 0, "le": math.inf}


@section("loss")
class LossOptions:
    """What `policy_loss` computes. A field left as None takes its method's published value."""

    correction: Literal["none", "tis", "icepop", "masked_is", "triage"] = setting(
        "none", "The correction for a sampler that differs from the learner"
    )
    ratio: Literal["token", "gspo", "cispo"] = setting(
        "token", "PPO's ratio of a token, GSPO's of an answer, or CISPO's clipped weight"
    )
    reduction: Literal["token", "response", "fixed"] | None = setting(
        None, "Average over all tokens, within each answer first, or by a fixed length an answer"
    )
    clip_low: float | None = setting(None, "The ratio is clipped at 1 minus this", **_FROM_ZERO)
    clip_high: float | None = setting(None, "The ratio is clipped at 1 plus this", **_FROM_ZERO)
    weight_level: Level = setting("token", "What an importance weight is taken over")
    weight_low: float | None = setting(None, "Lower bound of that weight", **_FROM_ZERO)
    weight_high: float | None = setting(None, "Upper bound of that weight", **_FROM_ZERO)
    veto: float = setting(
        1e-4, "`masked_is` drops an answer if a token's weight is below this", **_FROM_ZERO
    )
    gate: bool = setting(True, "Use TRIAGE's gate")
    gate_segment: int = setting(64, "Tokens in a segment of the gate", ge=1)
    repair: bool = setting(True, "Use TRIAGE's repair term")
    repair_weight: float = setting(0.015, "Weight of the repair term", **_FROM_ZERO)
    repair_segment: int = setting(128, "Tokens in a segment of the repair term", ge=1)
    gate_scope: Literal["q3", "whole"] = setting(
        "q3", "What the gate damps in a segment: the tokens with a negative gap, or all"
    )
    repair_scope: Literal["adv_positive", "whole", "q2"] = setting(
        "adv_positive", "What the repair pulls on: good answers, all, or good answers' low tokens"
    )
    dual_clip: float | None = setting(
        None, "Caps the ratio where the advantage is negative", gt=1, le=math.inf
    )
    entropy_weight: float = setting(0.0, "Weight of an entropy bonus", ge=0, lt=math.inf)
    fixed_length: int | None = setting(
        None, "The length of `reduction=fixed`. By default `rollout.max_new_tokens`", ge=1
    )
    advantage: Literal["grpo", "dr_grpo", "rloo"] = setting(
        "grpo", "How a group's rewards become advantages"
    )
    balance_lengths: bool = setting(
        False, "Damp the negative advantages of long answers, as TRIAGE's launcher does"
    )
    mask_truncated: bool = setting(False, "Do not train on answers cut at the length limit")

    def __post_init__(self) -> None:
        numbers = self._for_native().numbers
        low, high = numbers["weight_low"], numbers["weight_high"]
        if low > high:
            raise InputError(f"loss option weight_low ({low:g}) is above weight_high ({high:g})")
        if self.ratio == "cispo" and self.dual_clip is not None:
            raise InputError(
                "loss.dual_clip is part of PPO's clip, which loss.ratio=cispo replaces"
            )

    @property
    def gated(self) -> bool:
        """Whether token weights, and so the normalisers, depend on the gap."""
        return self.correction == "triage" and self.gate

    @property
    def divides_by_gate(self) -> bool:
        """Whether the loss's divisor depends on the gaps of the whole update."""
        return self.gated and self._for_native().choices["reduction"] == "token"

    def repairs(self, advantage: float) -> bool:
        """Whether TRIAGE's repair term covers a response with this advantage."""
        in_scope = advantage > 0 or self.repair_scope == "whole"
        return self.correction == "triage" and self.repair and in_scope

    def _for_native(self) -> native.LossSettings:
        values: dict[str, Any] = {"reduction": "token", "clip_low": 0.2, "clip_high": 0.28}
        if self.ratio == "gspo":
            values = {"reduction": "response", "clip_low": 3e-4, "clip_high": 4e-4}
        elif self.ratio == "cispo":
            values |= {"clip_low": 1.0, "clip_high": 4.0}
        if self.advantage == "dr_grpo":
            values["reduction"] = "fixed"
        values |= {"dual_clip": math.inf, "fixed_length": 0}
        bounds = {"icepop": (0.5, 5.0), "masked_is": (0.5, 2.0)}.get(self.correction, (0.0, 2.0))
        if self.correction == "masked_is" and self.weight_level == "geometric":
            bounds = (0.999, 1.001)
        values["weight_low"], values["weight_high"] = bounds
        values |= {name: value for name, value in asdict(self).items() if value is not None}
        names = {name: value for name, value in values.items() if isinstance(value, str)}
        numbers = {name: float(value) for name, value in values.items() if name not in names}
        return native.LossSettings(names, numbers)


class PolicyLoss(NamedTuple):
    """Scalar tensors: the loss, and what the PPO clip and TRIAGE's gate and repair acted on."""

    loss: Tensor
    clipped_tokens: Tensor
    gated_tokens: Tensor
    repaired_segments: Tensor


def group_advantages(
    rewards: Tensor,
    *,
    lengths: Tensor | None = None,
    update_lengths: Tensor | None = None,
    options: LossOptions | None = None,
    **changes: Any,
) -> Tensor:
    """Float32 advantages for rewards of shape [prompts, responses], by default GRPO's.

    Of the options, `advantage` and `balance_lengths` act here. The latter needs each response's
    number of tokens in `lengths`, and `update_lengths` if these groups are part of a larger update.
    """
    settings = _settle(options, None, changes)
    advantages = native.group_advantages(rewards=rewards, settings=settings)
    if not settings.numbers["balance_lengths"]:
        return advantages
    if lengths is None:
        raise InputError("balance_lengths needs each response's number of tokens: pass lengths=")
    whole = lengths if update_lengths is None else update_lengths
    return native.balance_lengths(advantages=advantages, lengths=lengths, update_lengths=whole)


def policy_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    sampler_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    correction: str | None = None,
    *,
    options: LossOptions | None = None,
    normalizers: Tensor | None = None,
    entropy: Tensor | None = None,
    **changes: Any,
) -> PolicyLoss:
    """The clipped policy loss, with a correction for the gap between sampler and learner.

    `advantages` is [responses] and the other tensors are [responses, tokens]. Only `log_probs`
    gets a gradient, and values where `mask` is 0 are ignored. Settings come from `options`, or as
    keywords with the names of its fields. For a micro-batch, pass the whole update's
    `loss_normalizers` as `normalizers`, and add up the losses. `entropy_weight` needs each token's
    `entropy`, which then gets a gradient too.
    """
    results = native.policy_loss(
        log_probs=log_probs,
        entropy=entropy,
        rollouts=native.Rollouts(old_log_probs, sampler_log_probs, advantages, mask),
        settings=_settle(options, correction, changes),
        normalizers=normalizers,
    )
    return PolicyLoss(*results)


def loss_normalizers(
    old_log_probs: Tensor,
    sampler_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    correction: str | None = None,
    *,
    options: LossOptions | None = None,
    **changes: Any,
) -> Tensor:
    """The divisors of `policy_loss`. Add them up over an update's micro-batches and ranks."""
    rollouts = native.Rollouts(old_log_probs, sampler_log_probs, advantages, mask)
    return native.loss_normalizers(
        rollouts=rollouts, settings=_settle(options, correction, changes)
    )


def token_weights(
    old_log_probs: Tensor,
    sampler_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    options: LossOptions,
) -> Tensor:
    """What the correction multiplies each token's loss by, TRIAGE's gate included."""
    rollouts = native.Rollouts(old_log_probs, sampler_log_probs, advantages, mask)
    return native.token_weights(rollouts=rollouts, settings=options._for_native())


def kl_penalty(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """Each token's estimate of the KL divergence from the policy to the reference."""
    return native.kl_penalty(log_probs=log_probs, reference_log_probs=reference_log_probs)


def teacher_penalty(log_probs: Tensor, teacher_log_probs: Tensor) -> Tensor:
    """Each sampled token's term whose gradient estimates that of KL(policy || teacher)."""
    return native.teacher_penalty(log_probs=log_probs, teacher_log_probs=teacher_log_probs)


def gap_statistics(
    gap: Tensor,
    lengths: Sequence[int] | None = None,
    advantages: Sequence[float] | None = None,
    *,
    mask: Tensor | None = None,
    tail_threshold: float | None = None,
) -> dict[str, float]:
    """The figures of docs/diagnosis.md, from each token's learner minus sampler log-prob.

    `gap` holds responses of `lengths` tokens, end to end. The quadrants and the tail need each
    response's advantage, and are left out without.
    """
    lengths = [gap.numel()] if lengths is None else lengths
    weights = [0.0] * len(lengths) if advantages is None else advantages
    figures = native.gap_statistics(
        gap=gap,
        mask=mask,
        lengths=torch.as_tensor(lengths, dtype=torch.int64),
        advantages=torch.as_tensor(weights, dtype=torch.float64),
        tail_threshold=tail_threshold,
    )
    if advantages is None:
        figures = dict(takewhile(lambda item: item[0] != "q1", figures.items()))
    return figures | {"tokens": int(figures["tokens"])}


def _settle(
    options: LossOptions | None, correction: str | None, changes: dict[str, Any]
) -> native.LossSettings:
    if correction is not None:
        changes = changes | {"correction": correction}
    options = options or LossOptions()
    return (replace(options, **changes) if changes else options)._for_native()
