"""What a learner minimises, as sums over micro-batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from minite.objective import LossOptions, kl_penalty, loss_normalizers, policy_loss, teacher_penalty
from minite.rollout.batches import Rollout
from minite.training.batches import MicroBatch
from minite.training.passes import Live


class Divisors(NamedTuple):
    """Those of one optimiser step, over all its micro-batches and ranks."""

    tokens: int
    normalizers: Tensor
    """As `loss_normalizers` gives them."""


class Objective(Protocol):
    @property
    def needs_entropy(self) -> bool: ...

    def has_gradient(self, rollout: Rollout) -> bool:
        """Those that have none are spared the backward pass, but count in the divisors."""

    def normalizers(self, batch: MicroBatch) -> Tensor: ...

    def terms(self, batch: MicroBatch, live: Live, divisors: Divisors) -> dict[str, Tensor]:
        """The batch's part of `loss`, which has the gradient, and of the sums behind `figures`."""

    def figures(self, sums: Mapping[str, float], divisors: Divisors) -> dict[str, float]: ...


class SupervisedObjective:
    """The mean negative log-likelihood of the responses' tokens."""

    needs_entropy = False

    def has_gradient(self, rollout: Rollout) -> bool:
        return True

    def normalizers(self, batch: MicroBatch) -> Tensor:
        return batch.advantages.new_zeros(3)

    def terms(self, batch: MicroBatch, live: Live, divisors: Divisors) -> dict[str, Tensor]:
        return {"loss": -live.log_probs.sum() / divisors.tokens}

    def figures(self, sums: Mapping[str, float], divisors: Divisors) -> dict[str, float]:
        return {"loss": sums["loss"]}


@dataclass(frozen=True)
class PolicyObjective:
    """The policy loss, and terms that pull towards `reference` and `teacher`."""

    options: LossOptions
    temperature: float = 1.0
    reference: Any = None
    kl_weight: float = 0.0
    teacher: Any = None
    teacher_weight: float = 1.0

    @property
    def needs_entropy(self) -> bool:
        return bool(self.options.entropy_weight)

    def has_gradient(self, rollout: Rollout) -> bool:
        return bool(rollout.advantage != 0 or self.needs_entropy or self.has_ungated_terms(rollout))

    def has_ungated_terms(self, rollout: Rollout) -> bool:
        """Whether its loss may have a term that the sum of the gate's weights does not divide."""
        pulls = self.kl_weight or self.teacher is not None
        return bool(pulls or self.options.repairs(rollout.advantage))

    def normalizers(self, batch: MicroBatch) -> Tensor:
        return loss_normalizers(*_known_before(batch), options=self.options)

    def terms(self, batch: MicroBatch, live: Live, divisors: Divisors) -> dict[str, Tensor]:
        terms = policy_loss(
            batch.pad(live.log_probs),
            *_known_before(batch),
            options=self.options,
            normalizers=divisors.normalizers,
            entropy=None if live.entropy is None else batch.pad(live.entropy),
        )._asdict()
        if self.kl_weight:
            reference = self._log_probs(self.reference, batch)
            terms["kl"] = kl_penalty(live.log_probs, reference).sum() / divisors.tokens
            terms["loss"] = terms["loss"] + self.kl_weight * terms["kl"]
        if self.teacher is not None:
            wanted = self._log_probs(self.teacher, batch)
            penalty = teacher_penalty(live.log_probs, wanted).sum() / divisors.tokens
            terms["loss"] = terms["loss"] + self.teacher_weight * penalty
            terms["teacher_kl"] = (live.log_probs.detach() - wanted).sum() / divisors.tokens
        return terms

    def figures(self, sums: Mapping[str, float], divisors: Divisors) -> dict[str, float]:
        figures = {
            "loss": sums["loss"],
            "clip_share": sums["clipped_tokens"] / divisors.tokens,
            "gated_share": sums["gated_tokens"] / divisors.tokens,
            "repaired_share": sums["repaired_segments"] / max(divisors.normalizers[2].item(), 1),
        }
        pulls = {"kl": self.kl_weight, "teacher_kl": self.teacher is not None}
        return figures | {name: sums[name] for name, is_on in pulls.items() if is_on}

    @torch.no_grad()
    def _log_probs(self, model: Any, batch: MicroBatch) -> Tensor:
        rows = model.log_probs(batch.prompts, batch.responses, temperature=self.temperature)
        return batch.of_sampled(rows)


def _known_before(batch: MicroBatch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        batch.pad(batch.old_log_probs),
        batch.pad(batch.sampler_log_probs),
        batch.advantages,
        batch.mask,
    )
