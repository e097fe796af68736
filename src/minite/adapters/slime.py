"""minite's losses for slime: two functions that its flags name. See docs/slime.md."""

import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from itertools import chain, islice
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from minite.adapters.common import (
    Rollouts,
    add_ranks,
    refuse,
    response_advantages,
    update_normalizers,
    with_clip,
)
from minite.objective import LossOptions, policy_loss
from minite.support.errors import InputError, suggest

_VERSIONS = "minite's adapter works with THUDM/slime 0.3.1."

try:
    from megatron.core import mpu
    from slime.backends.megatron_utils.loss import (
        compute_approx_kl,
        get_log_probs_and_entropy,
        get_rollout_top_p_logprob_kwargs,
    )
except ImportError as error:
    raise ImportError(f"{error}. {_VERSIONS} The slime on PyPI is another package.") from error


class _Update(NamedTuple):
    normalizers: Tensor
    tokens: Tensor
    """What Megatron will divide the gradients by."""


# slime hands the loss fixed fields only, so a response's update is found by its tensor's identity.
_updates: dict[int, _Update] = {}


def prepare(args: Namespace, rollout_id: int, rollout_data: dict[str, Any]) -> None:
    """For --rollout-data-postprocess-path: finds the normalisers of each update in a rollout."""
    options = _options(args)
    _updates.clear()
    if not mpu.is_pipeline_last_stage():
        return
    if "micro_batch_indices" not in rollout_data:
        raise InputError(f"this slime does not share its micro-batch schedule. {_VERSIONS}")
    group = mpu.get_data_parallel_group()
    micro_batches = iter(rollout_data["micro_batch_indices"])
    for count in rollout_data["num_microbatches"]:
        samples = list(chain.from_iterable(islice(micro_batches, count)))
        rollouts = _rollouts(rollout_data, samples)
        tokens = rollouts.mask.sum(1).clamp_min(1).sum()
        update = _Update(update_normalizers([rollouts], options, group), add_ranks(tokens, group))
        _updates.update({id(rollout_data["advantages"][i]): update for i in samples})


def loss(
    args: Namespace,
    batch: dict[str, Any],
    logits: Tensor,
    sum_of_sample_mean: Callable[[Tensor], Tensor],
) -> tuple[Tensor, dict[str, Tensor]]:
    """For --custom-loss-function-path. The loss and the metrics are sums over tokens."""
    update = _updates.get(id(batch["advantages"][0]))
    if update is None:
        raise InputError(f"add --rollout-data-postprocess-path {__name__}.prepare")
    _, scores = get_log_probs_and_entropy(
        logits,
        args=args,
        unconcat_tokens=batch["unconcat_tokens"],
        total_lengths=batch["total_lengths"],
        response_lengths=batch["response_lengths"],
        with_entropy=True,
        **get_rollout_top_p_logprob_kwargs(args, batch),
    )
    rollouts = _rollouts(batch, list(range(len(batch["advantages"]))))
    result = policy_loss(
        pad_sequence(scores["log_probs"], batch_first=True),
        *rollouts,
        options=_options(args),
        normalizers=update.normalizers,
    )
    total = result.loss * update.tokens
    metrics = {}
    if args.use_kl_loss:
        kl = sum_of_sample_mean(_kl(args, batch, torch.cat(scores["log_probs"])))
        metrics["kl_loss"] = kl.detach()
        if args.kl_loss_coef:  # At 0 it is only logged, and may overflow.
            total = total + args.kl_loss_coef * kl
    return total, metrics | {
        "loss": total.detach(),
        "entropy_loss": sum_of_sample_mean(torch.cat(scores["entropy"])).detach(),
        "pg_clipfrac": result.clipped_tokens.float(),
        "gated_share": result.gated_tokens.float(),
        "gap_mean_abs": rollouts.gap().abs().sum(),
    }


def _kl(args: Namespace, batch: dict[str, Any], live: Tensor) -> Tensor:
    """slime's own estimate, for each token."""
    if not batch.get("ref_log_probs"):
        raise InputError("--use-kl-loss needs the reference model's log-probs: set --ref-load")
    ratio = (live - torch.cat(batch["log_probs"])).exp() if args.use_unbiased_kl else None
    reference = torch.cat(batch["ref_log_probs"])
    return compute_approx_kl(live, reference, args.kl_loss_type, importance_ratio=ratio)


def _options(args: Namespace) -> LossOptions:
    refuse(
        "minite's loss",
        {
            "--context-parallel-size above 1": args.context_parallel_size > 1,
            "--use-rollout-logprobs": args.use_rollout_logprobs,
            "--use-tis (see minite_loss)": args.use_tis,
            "--use-opsm": args.use_opsm,
            "--entropy-coef": args.entropy_coef,
            "an --advantage-estimator other than grpo": args.advantage_estimator != "grpo",
        },
    )
    if not args.calculate_per_token_loss:
        raise InputError("minite's loss needs --calculate-per-token-loss")
    chosen = {"correction": "triage", **(getattr(args, "minite_loss", None) or {})}
    known = [field.name for field in fields(LossOptions)]
    for name in chosen.keys() - known:
        raise InputError(f"minite_loss has no key '{name}'. {suggest(name, known)}")
    high = args.eps_clip if args.eps_clip_high is None else args.eps_clip_high
    return with_clip(LossOptions(**chosen), args.eps_clip, high)


def _rollouts(data: dict[str, Any], samples: list[int]) -> Rollouts:
    def padded(key: str) -> Tensor:
        if not data.get(key):
            raise InputError(f"minite's loss needs '{key}', which slime's rollout data lacks")
        return pad_sequence([data[key][i] for i in samples], batch_first=True)

    mask = padded("loss_masks")
    advantages = response_advantages(padded("advantages"), mask)
    return Rollouts(padded("log_probs"), padded("rollout_log_probs"), advantages, mask)


def _check_flags_early() -> None:
    """slime imports this as its actor starts, but calls it only after the first rollout."""
    args = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    if getattr(args, "custom_loss_function_path", None) == f"{__name__}.loss":
        _options(cast(Namespace, args))


_check_flags_early()
