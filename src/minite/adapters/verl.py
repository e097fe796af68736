"""minite's losses and layers for verl. Importing this registers them; see docs/verl.md."""

import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import minite
from minite.adapters.common import (
    Rollouts,
    refuse,
    require_version,
    response_advantages,
    update_normalizers,
    with_clip,
)
from minite.objective import LossOptions
from minite.quant.staleness import expire
from minite.support.errors import InputError

require_version("verl", "0.9")

from verl.trainer.ppo.core_algos import register_policy_loss  # noqa: E402
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead  # noqa: E402

_REDUCTIONS: dict[str, Any] = {"token-mean": "token", "seq-mean-token-mean": "response"}
_FIELDS = ("old_log_probs", "rollout_is_weights", "advantages", "response_mask")
_HOW_TO_WEIGH = (
    "Set actor_rollout_ref.rollout.calculate_log_probs=true and, under "
    "algorithm.rollout_correction, rollout_is=token and rollout_is_threshold=1e9."
)


@dataclass
class _Update:
    """The mini-batch that an engine is training on."""

    data: Any
    group: Any
    normalizers: Tensor | None = None


_update: ContextVar[_Update | None] = ContextVar("update", default=None)


def register_loss(name: str, options: LossOptions) -> None:
    """Makes `policy_loss.loss_mode=name` select minite's loss with these options."""
    register_policy_loss(name)(partial(_policy_loss, options))


def _policy_loss(
    options: LossOptions,
    *,
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str,
    config: Any,
    rollout_is_weights: Tensor | None = None,
) -> tuple[Tensor, dict[str, float]]:
    options = _settle(options, loss_agg_mode, config)
    if rollout_is_weights is None and (options.correction != "none" or os.getenv("MINITE_DUMP")):
        raise InputError(f"minite needs the sampler's log-probs. {_HOW_TO_WEIGH}")
    rollouts = _rollouts(old_log_prob, rollout_is_weights, advantages, response_mask)
    _dump(rollouts)
    gap = rollouts.gap().abs()
    tokens = max(len(gap), 1)
    info = config.global_batch_info
    if update := _update.get():
        if update.normalizers is None:
            fields = update.data.select(*_FIELDS, strict=False).to(log_prob.device)
            whole = _rollouts(*map(fields.to_padded_tensor().get, _FIELDS))
            update.normalizers = update_normalizers([whole], options, update.group)
        normalizers = update.normalizers
    else:
        # Another engine, which tells the update's size and no more. The gate's total weight is
        # then unknown, which leaves the paper's form, and the segment count is an estimate.
        options = replace(options, reduction="response") if options.gated else options
        segments = minite.loss_normalizers(*rollouts, options=options)[2].item()
        total = info["batch_num_tokens"]
        normalizers = torch.tensor([total, info["global_batch_size"], segments * total / tokens])
    result = minite.policy_loss(log_prob, *rollouts, options=options, normalizers=normalizers)
    metrics = {
        "actor/pg_clipfrac": result.clipped_tokens.item() / tokens,
        "minite/gated_share": result.gated_tokens.item() / tokens,
    }
    if rollout_is_weights is not None:
        metrics["minite/gap_mean_abs"] = gap.sum().item() / tokens
    # Gradients are averaged over the data-parallel ranks.
    return result.loss * info["dp_size"], metrics


def _settle(options: LossOptions, loss_agg_mode: str, config: Any) -> LossOptions:
    engine = getattr(config, "engine", None)
    sizes = ("context_parallel_size", "ulysses_sequence_parallel_size")
    refuse("minite's loss", {f"{size} above 1": getattr(engine, size, 1) > 1 for size in sizes})
    if loss_agg_mode not in _REDUCTIONS:
        raise InputError(f"loss_agg_mode must be {' or '.join(_REDUCTIONS)}, got {loss_agg_mode}")
    low, high = (
        config.clip_ratio if bound is None else bound
        for bound in (config.clip_ratio_low, config.clip_ratio_high)
    )
    reduction = options.reduction or _REDUCTIONS[loss_agg_mode]
    return with_clip(replace(options, reduction=reduction), low, high)


def _rollouts(old: Tensor, weights: Tensor | None, advantages: Tensor, mask: Tensor) -> Rollouts:
    """verl passes exp(learner - sampler) in place of the sampler's log-probs."""
    valid = mask.bool()
    if weights is not None and not (weights[valid] > 0).all():
        raise InputError(f"a token's rollout_is_weights is not positive. {_HOW_TO_WEIGH}")
    sampled = old if weights is None else old - weights.where(valid, 1).log()
    return Rollouts(old, sampled, response_advantages(advantages, valid), valid)


def _dump(rollouts: Rollouts) -> None:
    if not (name := os.getenv("MINITE_DUMP")):
        return
    folder = Path(name).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{time.time_ns()}-rank{os.getenv('RANK', '0')}.partial"
    save_file({k: v.detach().cpu().clone() for k, v in rollouts._asdict().items()}, path)
    path.rename(path.with_suffix(".safetensors"))


# verl prefers an engine that names a vendor to its own, which names none.
@EngineRegistry.register("language_model", ["fsdp", "fsdp2"], device="cuda", vendor="nvidia")
class Engine(FSDPEngineWithLMHead):
    """verl's FSDP engine. It shows the loss the whole update, and converts the actor's layers."""

    def _build_module(self) -> nn.Module:
        recipe = None if self.engine_config.forward_only else os.getenv("MINITE_RECIPE")
        if not recipe:
            return super()._build_module()
        refuse(
            "MINITE_RECIPE",
            {
                "strategy=fsdp (use fsdp2)": self.engine_config.strategy != "fsdp2",
                "LoRA": self._is_lora,
                "verl's QAT": self._qat_enabled,
            },
        )
        resolved = minite.Recipe.resolve(recipe)
        return minite.convert(super()._build_module(), resolved, quiet=self.rank != 0)

    def forward_backward_batch(
        self, data: Any, loss_function: Callable[..., Any], forward_only: bool = False
    ) -> Any:
        # verl's asynchronous trainers swap the shards in place, which FSDP2 hides from the layers.
        expire(self.module)
        token = _update.set(_Update(data, self.get_data_parallel_group()))
        try:
            return super().forward_backward_batch(data, loss_function, forward_only)
        finally:
            _update.reset(token)


for _name in get_args(LossOptions.__annotations__["correction"]):
    register_loss(f"minite_{_name}", LossOptions(correction=_name))
