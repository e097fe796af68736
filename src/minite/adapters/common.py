"""What the adapters share: the version check, and a framework's tensors in minite's form."""

from collections.abc import Iterable
from dataclasses import replace
from importlib import metadata
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from minite.objective import LossOptions, loss_normalizers
from minite.support.errors import InputError


class Rollouts(NamedTuple):
    """The arguments of `policy_loss` that are known before the update."""

    old_log_probs: Tensor
    sampler_log_probs: Tensor
    advantages: Tensor
    mask: Tensor

    def gap(self) -> Tensor:
        """Learner minus sampler, for each valid token."""
        return (self.old_log_probs.detach() - self.sampler_log_probs)[self.mask.bool()]


def require_version(package: str, series: str) -> None:
    """The adapters rely on private hooks, which change between releases."""
    fix = f"pip install '{package}~={series}.0'"
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise ImportError(f"minite's adapter needs {package} {series}: {fix}") from None
    if found.split(".")[:2] != series.split("."):
        raise ImportError(f"minite's adapter works with {package} {series}, not {found}: {fix}")


def refuse(reason: str, settings: dict[str, Any]) -> None:
    """Stops if any of the named settings is in use."""
    if used := [name for name, value in settings.items() if value]:
        raise InputError(f"{reason} does not support {', '.join(used)}. Turn that off.")


def with_clip(options: LossOptions, low: float, high: float) -> LossOptions:
    """Takes the framework's PPO clip, unless the options have their own."""
    refuse(
        "an adapter, which leaves advantages, masks and entropy to its framework,",
        {
            f"advantage={options.advantage}": options.advantage != "grpo",
            "balance_lengths": options.balance_lengths,
            "mask_truncated": options.mask_truncated,
            "entropy_weight": options.entropy_weight,
        },
    )
    return replace(
        options,
        clip_low=low if options.clip_low is None else options.clip_low,
        clip_high=high if options.clip_high is None else options.clip_high,
    )


def response_advantages(per_token: Tensor, mask: Tensor) -> Tensor:
    """Each response's advantage, from a framework that repeats it for every token."""
    valid = mask.bool()
    first = per_token.gather(1, valid.byte().argmax(1, keepdim=True))
    if (valid & (per_token != first)).any():
        raise InputError(
            "minite's loss takes one finite advantage for each response, as in GRPO, but these "
            "are NaN or vary within a response. Use the grpo estimator, with no KL in the reward."
        )
    return first[:, 0]


def update_normalizers(parts: Iterable[Rollouts], options: LossOptions, group: Any) -> Tensor:
    """The divisors of an update, from this rank's `parts`. All ranks of `group` must call it."""
    own = torch.stack([loss_normalizers(*part, options=options) for part in parts]).sum(0)
    return add_ranks(own, group)


def add_ranks(values: Tensor, group: Any) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(values, group=group)
    return values
