"""What a learner minimises, as sums over micro-batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minite.objective import LossOptions, kl_penalty, loss_normalizers, policy_loss
from minite.rollout.batches import Rollout
from minite.training.batches import MicroBatch


class Divisors(NamedTuple):
    """Those of one optimiser step, over all its micro-batches and ranks."""

    tokens: int
    normalizers: Tensor
    """As `loss_normalizers` gives them."""


@dataclass(frozen=True)
class PolicyObjective:
    """The policy loss, and a KL term that pulls towards `reference`."""

    options: LossOptions
    temperature: float = 1.0
    reference: Any = None
    kl_weight: float = 0.0

    def has_gradient(self, rollout: Rollout) -> bool:
        return bool(rollout.advantage != 0 or self.has_ungated_terms(rollout))

    def has_ungated_terms(self, rollout: Rollout) -> bool:
        """Whether its loss may have a term that the sum of the gate's weights does not divide."""
        return bool(self.kl_weight or self.options.repairs(rollout.advantage))

    def normalizers(self, batch: MicroBatch) -> Tensor:
        return loss_normalizers(*_known_before(batch), options=self.options)

    def terms(self, batch: MicroBatch, live: Tensor, divisors: Divisors) -> dict[str, Tensor]:
        """The batch's part of `loss`, which has the gradient, and of the sums behind `figures`."""
        terms = policy_loss(
            batch.pad(live),
            *_known_before(batch),
            options=self.options,
            normalizers=divisors.normalizers,
        )._asdict()
        if self.kl_weight:
            reference = self._log_probs(self.reference, batch)
            terms["kl"] = kl_penalty(live, reference).sum() / divisors.tokens
            terms["loss"] = terms["loss"] + self.kl_weight * terms["kl"]
        return terms

    def figures(self, sums: Mapping[str, float], divisors: Divisors) -> dict[str, float]:
        figures = {
            "loss": sums["loss"],
            "clip_share": sums["clipped_tokens"] / divisors.tokens,
            "gated_share": sums["gated_tokens"] / divisors.tokens,
            "repaired_share": sums["repaired_segments"] / max(divisors.normalizers[2].item(), 1),
        }
        return figures | ({"kl": sums["kl"]} if self.kl_weight else {})

    @torch.no_grad()
    def _log_probs(self, model: Any, batch: MicroBatch) -> Tensor:
        rows = model.log_probs(batch.prompts, batch.responses, temperature=self.temperature)
        return torch.cat(rows)


def _known_before(batch: MicroBatch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        batch.pad(batch.old_log_probs),
        batch.pad(batch.sampler_log_probs),
        batch.advantages,
        batch.mask,
    )
