"""Policy updates from a batch of rollouts."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor

from minite.distributed.ranks import Ranks
from minite.objective import LossOptions, gap_statistics
from minite.optim import ClippedAdamW, OptimOptions
from minite.quant.staleness import PackedModule
from minite.rollout.batches import Rollout
from minite.support.clock import timed
from minite.support.errors import InputError
from minite.training.balance import count_tokens
from minite.training.batches import MicroBatch
from minite.training.gated_step import GatedStep
from minite.training.heap import keep_freed_memory
from minite.training.objectives import Objective, PolicyObjective, SupervisedObjective
from minite.training.passes import Passes
from minite.training.step import Step


class Learner:
    """Owns the optimiser of `model`, a module with the `log_probs` method of `minite.Model`.

    Args:
        temperature: the sampler's.
        aligned: the sampler is known to agree with the learner, so its log-probs can stand for the
            old ones where those would cost a forward pass. The gap is measured either way.
        updates_per_rollout: how many optimiser steps share the rollouts of one `update`.
        later_updates: under `ratio` each step sees the steps before it, and PPO's ratio corrects
            for them. Under `held` all run on the packed weights that the sampler had.
        reference: the model that the KL term, of weight `kl_weight`, pulls towards.
        teacher: a model with the same token ids, whose log-probs guide the responses' own.
        supervised: the responses are given, not sampled. The loss is their negative
            log-likelihood, and there is no gap.
        ranks: those that shard `model`. All get the same rollouts, and work on their share.
    """

    def __init__(
        self,
        model: Any,
        optim: OptimOptions | None = None,
        loss: LossOptions | None = None,
        *,
        micro_batch_tokens: int = 16384,
        temperature: float = 1.0,
        aligned: bool = False,
        updates_per_rollout: int = 1,
        later_updates: Literal["held", "ratio"] = "ratio",
        reference: Any = None,
        kl_weight: float = 0.0,
        teacher: Any = None,
        teacher_weight: float = 1.0,
        supervised: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        if later_updates not in ("held", "ratio"):
            raise InputError(f"later_updates must be held or ratio, got {later_updates!r}")
        if later_updates == "held" and not isinstance(model, PackedModule):
            raise InputError(
                f"later_updates=held needs a minite.Model, got {type(model).__name__}: use ratio"
            )
        self.model = model
        self.device: torch.device = next(model.parameters()).device
        self.ranks = ranks or Ranks(self.device)
        self.optimizer = ClippedAdamW(model.parameters(), optim or OptimOptions(), self.ranks)
        if hasattr(model, "reduce_in"):  # It is sharded.
            in_bf16 = self.optimizer.options.reduce == "bf16"
            model.reduce_in(torch.bfloat16 if in_bf16 else torch.float32)
        self.gaps: dict[Rollout, Tensor] = {}
        """Each token's learner minus sampler log-prob, as the latest `update` measured it."""
        if supervised and (kl_weight or teacher is not None or loss not in (None, LossOptions())):
            raise InputError("a supervised learner takes no loss options, KL term or teacher")
        self._loss = loss or LossOptions()
        self._supervised = supervised
        self._objective: Objective = (
            SupervisedObjective()
            if supervised
            else PolicyObjective(
                self._loss, temperature, reference, kl_weight, teacher, teacher_weight
            )
        )
        self._passes = Passes(model, temperature, micro_batch_tokens, self.ranks)
        self._aligned = aligned
        self._updates_per_rollout = updates_per_rollout
        self._holds = later_updates == "held"
        if self.device.type == "cpu":
            keep_freed_memory()

    def update(
        self, rollouts: Sequence[Rollout], tail_threshold: float | None = None
    ) -> dict[str, float]:
        """Steps the optimiser, frees the gradients and returns metrics. It does not sync.

        A step is skipped if no response has an advantage, or if the loss or the gradient is not
        finite. `updated` counts the steps that were taken.
        """
        self.optimizer.settle()
        metrics: dict[str, float] = {}
        with timed(metrics, "update", self.device), self._weights_for_rollout():
            if self._loss.mask_truncated:
                rollouts = [rollout for rollout in rollouts if not rollout.truncated]
            parts = _divide(rollouts, self._updates_per_rollout)
            steps = [self._plan(part, self._holds or not i) for i, part in enumerate(parts)]
            measured = [step for step in steps if step.at_old_weights or not self._aligned]
            for step in measured:
                if not step.at_old_weights:
                    self._passes.set_old_log_probs(step.batches)
            before, metrics["lr"] = self.optimizer.num_updates, self.optimizer.lr
            figures = [self._take(step, metrics) for step in steps]
            metrics |= {name: fmean(each[name] for each in figures) for name in figures[0]}
            metrics["updated"] = self.optimizer.num_updates - before
            if self._updates_per_rollout > 1:
                metrics["drift_mean_abs"] = _drift(steps)
            metrics |= getattr(self.model, "routing_statistics", dict)()
            if not self._supervised:
                metrics |= self._measure_gaps(rollouts, _batches(measured), tail_threshold)
        if self.ranks.joined:
            own = sum(count_tokens(batch.rollouts) for batch in _batches(steps))
            metrics |= {f"tokens_rank{i}": count for i, count in enumerate(self.ranks.gather(own))}
        return metrics

    def _weights_for_rollout(self) -> AbstractContextManager[None]:
        return self.model.hold() if self._holds else nullcontext()

    def _plan(self, rollouts: Sequence[Rollout], at_old_weights: bool) -> Step:
        gap_unknown = at_old_weights and not self._aligned
        kind = GatedStep if gap_unknown and self._loss.divides_by_gate else Step
        return kind(self._passes, self._objective, rollouts, at_old_weights)

    def _take(self, step: Step, times: dict[str, float]) -> dict[str, float]:
        try:
            if self.ranks.joined and not step.at_old_weights:  # Shards are never repacked unasked.
                self.model.sync()
            with timed(times, "backward", self.device):
                figures = step.run()
            with timed(times, "optimizer", self.device):
                finite = math.isfinite(figures["loss"])
                norm = self.optimizer.step(step.gradient_scale) if finite else math.nan
            return figures | {"grad_norm": norm}
        finally:
            self.optimizer.zero_grad(set_to_none=True)

    def _measure_gaps(
        self, given: Sequence[Rollout], batches: list[MicroBatch], tail_threshold: float | None
    ) -> dict[str, float]:
        pieces = [batch.old_log_probs - batch.sampler_log_probs for batch in batches]
        gap = torch.cat(self.ranks.gather(torch.cat(pieces).cpu() if pieces else torch.zeros(0)))
        places = {rollout: place for place, rollout in enumerate(given)}
        own = [places[rollout] for batch in batches for rollout in batch.rollouts]
        rollouts = [given[place] for place in self.ranks.join(own)]
        lengths = [rollout.num_sampled for rollout in rollouts]
        self.gaps = dict(zip(rollouts, gap.split(lengths) if rollouts else (), strict=True))
        advantages = [float(rollout.advantage) for rollout in rollouts]
        figures = gap_statistics(gap, lengths, advantages, tail_threshold=tail_threshold)
        return {f"gap_{name}": value for name, value in figures.items()}


def _divide(rollouts: Sequence[Rollout], num_parts: int) -> list[Sequence[Rollout]]:
    size = len(rollouts)
    count = max(min(num_parts, size), 1)
    return [rollouts[size * i // count : size * (i + 1) // count] for i in range(count)]


def _batches(steps: Sequence[Step]) -> list[MicroBatch]:
    return [batch for step in steps for batch in step.batches]


def _drift(steps: Sequence[Step]) -> float:
    """The mean |log-ratio| of the tokens that were trained on after the weights had changed."""
    tokens = sum(step.sums["drifted_tokens"] for step in steps)
    return sum(step.sums["drift"] for step in steps) / max(tokens, 1)
