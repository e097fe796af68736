"""One policy update from a batch of rollouts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minite.objective import LossOptions, gap_statistics, loss_normalizers, policy_loss
from minite.training.batches import MicroBatch, Rollout, split_by_tokens
from minite.training.clock import timed
from minite.training.optimizer import ClippedAdamW, OptimOptions


class Learner:
    """Owns the optimiser of `model`, a module with the `log_probs` method of `minite.Model`.

    `temperature` is the sampler's. `aligned` says that the sampler is known to agree with the
    learner, which spares TRIAGE a forward pass. The gap is measured either way.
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
    ) -> None:
        self.model = model
        self.optimizer = ClippedAdamW(model.parameters(), optim or OptimOptions())
        self.device: torch.device = next(model.parameters()).device
        self._loss = loss or LossOptions()
        self._micro_batch_tokens = micro_batch_tokens
        self._temperature = temperature
        self._aligned = aligned

    def update(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Takes one optimiser step, frees the gradients and returns metrics. It does not sync.

        The weights stay as they are if no response has an advantage, or if the loss or the
        gradient is not finite; `updated` is then 0.
        """
        metrics: dict[str, float] = {}
        with timed(metrics, "update", self.device):
            try:
                with timed(metrics, "backward", self.device):
                    metrics |= self._accumulate_gradients(rollouts)
                with timed(metrics, "optimizer", self.device):
                    before = self.optimizer.num_updates
                    finite = math.isfinite(metrics["loss"])
                    metrics["grad_norm"] = self.optimizer.step() if finite else math.nan
                    metrics["updated"] = self.optimizer.num_updates - before
            finally:
                self.optimizer.zero_grad(set_to_none=True)
        return metrics

    def _accumulate_gradients(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        # Responses without an advantage have no gradient. They still count in the normalisers,
        # and get a forward pass so that the gap is measured on every token.
        learning = self._split([r for r in rollouts if r.advantage != 0])
        idle = self._split([r for r in rollouts if r.advantage == 0])
        normalizers = torch.zeros(3, dtype=torch.float64, device=self.device)
        for batch in learning:
            look_ahead = self._loss.gated and not self._aligned
            normalizers += self._normalizers(batch, look_ahead)
        for batch in idle:
            normalizers += self._normalizers(batch, look_ahead=False)

        totals = torch.zeros(3, dtype=torch.float64, device=self.device)
        learner_log_probs = []
        for batch in learning:
            live = self._log_probs(batch)
            padded = batch.pad(live)
            # With one update for each rollout, the old log-probs are the live ones.
            result = policy_loss(
                padded,
                padded.detach(),
                batch.pad(batch.sampler_log_probs),
                batch.advantages,
                batch.mask,
                options=self._loss,
                normalizers=normalizers,
            )
            result.loss.backward()
            totals += torch.stack([value.detach().double() for value in result])
            learner_log_probs.append(live.detach())
        with torch.no_grad():
            learner_log_probs += [self._log_probs(batch) for batch in idle]

        nothing = [torch.zeros(0, device=self.device)]
        gap = gap_statistics(
            torch.cat(learner_log_probs or nothing),
            torch.cat([batch.sampler_log_probs for batch in learning + idle] or nothing),
        )
        loss, clipped, gated = totals.tolist()
        num_tokens = max(gap["tokens"], 1)
        return {
            "loss": loss,
            **{f"gap_{name}": value for name, value in gap.items()},
            "clip_share": clipped / num_tokens,
            "gated_share": gated / num_tokens,
        }

    def _split(self, rollouts: list[Rollout]) -> list[MicroBatch]:
        non_empty = [rollout for rollout in rollouts if len(rollout.tokens)]
        batches = split_by_tokens(non_empty, self._micro_batch_tokens)
        return [MicroBatch(batch, self.device) for batch in batches]

    @torch.no_grad()
    def _normalizers(self, batch: MicroBatch, look_ahead: bool) -> Tensor:
        sampled = batch.pad(batch.sampler_log_probs)
        old = batch.pad(self._log_probs(batch)) if look_ahead else sampled
        return loss_normalizers(old, sampled, batch.advantages, batch.mask, options=self._loss)

    def _log_probs(self, batch: MicroBatch) -> Tensor:
        return torch.cat(
            self.model.log_probs(batch.prompts, batch.responses, temperature=self._temperature)
        )
