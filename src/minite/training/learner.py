"""Policy updates from a batch of rollouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from minite.distributed.ranks import Ranks
from minite.objective import LossOptions, gap_statistics, kl_penalty, loss_normalizers, policy_loss
from minite.optim import ClippedAdamW, OptimOptions
from minite.rollout.batches import Rollout
from minite.support.clock import timed
from minite.training.balance import count_tokens
from minite.training.batches import MicroBatch
from minite.training.heap import keep_freed_memory
from minite.training.schedule import Round, Schedule, rounds_of, schedule_gated


@dataclass(frozen=True)
class _Step:
    """This rank's micro-batches for one optimiser step. `Schedule` explains the first four."""

    early: list[MicroBatch]
    ahead: list[MicroBatch]
    pivot: list[MicroBatch]
    late: list[MicroBatch]
    idle: list[MicroBatch]
    """Responses that have no gradient, and are spared the backward pass."""
    schedule: Schedule

    @property
    def batches(self) -> list[MicroBatch]:
        return [*self.early, *self.pivot, *self.late, *self.idle]


class Learner:
    """Owns the optimiser of `model`, a module with the `log_probs` method of `minite.Model`.

    Args:
        temperature: the sampler's.
        aligned: the sampler is known to agree with the learner, so its log-probs can stand for the
            old ones where those would cost a forward pass. The gap is measured either way.
        updates_per_rollout: how many optimiser steps share the rollouts of one `update`.
        reference: the model that the KL term, of weight `kl_weight`, pulls towards.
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
        reference: Any = None,
        kl_weight: float = 0.0,
        ranks: Ranks | None = None,
    ) -> None:
        self.model = model
        self.device: torch.device = next(model.parameters()).device
        self.ranks = ranks or Ranks(self.device)
        self.optimizer = ClippedAdamW(model.parameters(), optim or OptimOptions(), self.ranks)
        self.gaps: dict[Rollout, Tensor] = {}
        """Each token's learner minus sampler log-prob, as the latest `update` measured it."""
        self._loss = loss or LossOptions()
        self._micro_batch_tokens = micro_batch_tokens
        self._temperature = temperature
        self._aligned = aligned
        self._updates_per_rollout = updates_per_rollout
        self._reference = reference
        self._kl_weight = kl_weight
        self._passes_left = 0
        if self.device.type == "cpu":
            keep_freed_memory()

    def update(
        self, rollouts: Sequence[Rollout], tail_threshold: float | None = None
    ) -> dict[str, float]:
        """Steps the optimiser, frees the gradients and returns metrics. It does not sync.

        A step is skipped if no response has an advantage, or if the loss or the gradient is not
        finite. `updated` counts the steps that were taken.
        """
        metrics: dict[str, float] = {}
        with timed(metrics, "update", self.device):
            first, *others = _divide(rollouts, self._updates_per_rollout)
            parts = [self._plan(first, True), *(self._plan(part, False) for part in others)]
            batches = [batch for part in parts for batch in part.batches]
            measured = parts[0].batches if self._aligned else batches
            self._score(measured[len(parts[0].batches) :])  # before the weights change
            before = self.optimizer.num_updates
            steps = [self._step(part, part is parts[0], metrics) for part in parts]
            metrics |= {name: fmean(step[name] for step in steps) for name in steps[0]}
            metrics["updated"] = self.optimizer.num_updates - before
            metrics |= getattr(self.model, "routing_statistics", dict)()
            metrics |= self._measure_gaps(rollouts, measured, tail_threshold)
        if self.ranks.joined:
            own = sum(count_tokens(batch.rollouts) for batch in batches)
            metrics |= {f"tokens_rank{i}": count for i, count in enumerate(self.ranks.gather(own))}
        return metrics

    def _plan(self, rollouts: Sequence[Rollout], is_first: bool) -> _Step:
        def own(rounds: Sequence[Round]) -> list[MicroBatch]:
            batches = (each[self.ranks.rank] for each in rounds)
            return [MicroBatch(batch, self.device) for batch in batches if batch]

        sizes = self._micro_batch_tokens, self.ranks.size
        active = [r for r in rollouts if len(r.tokens) and self._has_gradient(r)]
        idle = [r for r in rollouts if len(r.tokens) and not self._has_gradient(r)]
        if is_first and not self._aligned and self._loss.divides_by_gate:
            recipe = getattr(self.model, "recipe", None)
            may_regroup = recipe is None or recipe.zero_gap
            schedule = schedule_gated(active, self._has_other_terms, *sizes, may_regroup)
        else:
            schedule = Schedule(late=rounds_of(active, *sizes))
        stages = schedule.early, schedule.ahead, schedule.pivot, schedule.late
        early, ahead, pivot, late = map(own, stages)
        return _Step(early, ahead, pivot, late, own(rounds_of(idle, *sizes)), schedule)

    def _has_gradient(self, rollout: Rollout) -> bool:
        return bool(rollout.advantage != 0 or self._kl_weight)

    def _has_other_terms(self, rollout: Rollout) -> bool:
        """Whether its loss may have a term that the gate's weights do not divide."""
        return bool(self._kl_weight or (self._loss.repair and rollout.advantage > 0))

    @torch.no_grad()
    def _score(self, batches: list[MicroBatch]) -> None:
        for batch in batches:
            batch.old_log_probs = self._log_probs(self.model, batch)

    def _step(self, step: _Step, is_first: bool, times: dict[str, float]) -> dict[str, float]:
        try:
            if self.ranks.joined and not is_first:  # Shards are never repacked unasked.
                self.model.sync()
            with timed(times, "backward", self.device):
                figures, scale = self._accumulate_gradients(step, is_first)
            with timed(times, "optimizer", self.device):
                finite = math.isfinite(figures["loss"])
                return figures | {"grad_norm": self.optimizer.step(scale) if finite else math.nan}
        finally:
            self.optimizer.zero_grad(set_to_none=True)

    def _accumulate_gradients(self, step: _Step, is_first: bool) -> tuple[dict[str, float], float]:
        """The step's figures, and the factor that its gradients carry."""
        schedule = step.schedule
        # Until a batch is scored its gap reads as 0, and the gate leaves its tokens their weight.
        normalizers = self._normalizers(step.batches)
        num_tokens = max(sum(self.ranks.gather(_count_response_tokens(step.batches))), 1)
        num_later = len(schedule.pivot) + len(schedule.late)
        self._passes_left = len(schedule.early) + num_later
        totals = torch.zeros(5, dtype=torch.float64, device=self.device)
        scale = 1.0

        def forward(batch: MicroBatch) -> Tensor:
            live = self._log_probs(self.model, batch)
            if is_first:  # The gap is taken from the very pass that carries the gradient.
                batch.old_log_probs = live.detach()
            return live

        for batch in step.early:
            totals += self._backward(batch, forward(batch), normalizers, num_tokens, scale)
        self._pad_passes(num_later)
        self._score(step.ahead)
        held = [forward(batch) for batch in step.pivot]
        if schedule.pivot:
            scored = [*step.early, *step.ahead, *step.pivot]
            ungated = sum(self.ranks.gather(_count_response_tokens(scored)))
            normalizers[0] += self._normalizers(scored)[0] - ungated
            if schedule.early:  # They were divided by all tokens. The rest must match them.
                scale = normalizers[0].item() / num_tokens
                totals[0] /= scale
        for batch in (*step.pivot, *step.late):
            live = held.pop() if held else forward(batch)
            totals += self._backward(batch, live, normalizers, num_tokens, scale)
        self._pad_passes(0)
        if is_first:
            self._score(step.idle)

        loss, kl, clipped, gated, repaired = self.ranks.sum(totals).tolist()
        shares = {
            "clip_share": clipped / num_tokens,
            "gated_share": gated / num_tokens,
            "repaired_share": repaired / max(normalizers[2].item(), 1),
        }
        return {"loss": loss, **shares, **({"kl": kl} if self._kl_weight else {})}, scale

    def _normalizers(self, batches: list[MicroBatch]) -> Tensor:
        """Those of all ranks' `batches`."""
        normalizers = torch.zeros(3, dtype=torch.float64, device=self.device)
        for batch in batches:
            normalizers += loss_normalizers(*_loss_inputs(batch), options=self._loss)
        return self.ranks.sum(normalizers)

    def _backward(
        self, batch: MicroBatch, live: Tensor, normalizers: Tensor, num_tokens: int, scale: float
    ) -> Tensor:
        loss, *counts = policy_loss(
            batch.pad(live), *_loss_inputs(batch), options=self._loss, normalizers=normalizers
        )
        kl = loss.new_zeros(())
        if self._kl_weight:
            with torch.no_grad():
                reference = self._log_probs(self._reference, batch)
            kl = kl_penalty(live, reference).sum() / num_tokens
            loss = loss + self._kl_weight * kl
        self._backward_together(scale * loss)
        return torch.stack([value.detach().double() for value in (loss, kl, *counts)])

    def _pad_passes(self, until_passes_left: int) -> None:
        """FSDP2's backward pass is a collective, so a rank without work runs empty ones."""
        while self._passes_left > until_passes_left:
            self._backward_together(0 * self.model.log_probs([[0]], [[0]])[0].sum())

    def _backward_together(self, loss: Tensor) -> None:
        self._passes_left -= 1
        if self.ranks.joined:
            self.model.expect_more_passes(self._passes_left > 0)
        self.ranks.wait()  # Its first collective would wait too, but not count that as idle.
        loss.backward()

    def _measure_gaps(
        self, given: Sequence[Rollout], batches: list[MicroBatch], tail_threshold: float | None
    ) -> dict[str, float]:
        pieces = [batch.old_log_probs - batch.sampler_log_probs for batch in batches]
        gap = torch.cat(self.ranks.gather(torch.cat(pieces).cpu() if pieces else torch.zeros(0)))
        places = {rollout: place for place, rollout in enumerate(given)}
        own = [places[rollout] for batch in batches for rollout in batch.rollouts]
        rollouts = [given[place] for place in self.ranks.join(own)]
        lengths = [len(rollout.tokens) for rollout in rollouts]
        self.gaps = dict(zip(rollouts, gap.split(lengths) if rollouts else (), strict=True))
        advantages = [float(rollout.advantage) for rollout in rollouts]
        figures = gap_statistics(gap, lengths, advantages, tail_threshold=tail_threshold)
        return {f"gap_{name}": value for name, value in figures.items()}

    def _log_probs(self, model: Any, batch: MicroBatch) -> Tensor:
        options: dict[str, Any] = {"temperature": self._temperature}
        if model is self.model and batch.rollouts[0].routes is not None:
            options["routes"] = [rollout.routes for rollout in batch.rollouts]
        return torch.cat(model.log_probs(batch.prompts, batch.responses, **options))


def _divide(rollouts: Sequence[Rollout], num_parts: int) -> list[Sequence[Rollout]]:
    size = len(rollouts)
    count = max(min(num_parts, size), 1)
    return [rollouts[size * i // count : size * (i + 1) // count] for i in range(count)]


def _count_response_tokens(batches: list[MicroBatch]) -> int:
    return sum(len(batch.sampler_log_probs) for batch in batches)


def _loss_inputs(batch: MicroBatch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        batch.pad(batch.old_log_probs),
        batch.pad(batch.sampler_log_probs),
        batch.advantages,
        batch.mask,
    )
