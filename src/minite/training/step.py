"""The gradient of one optimiser step."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from minite.rollout.batches import Rollout
from minite.training.batches import MicroBatch
from minite.training.objectives import Divisors, Objective
from minite.training.passes import Live, Passes


class Step:
    """This rank's micro-batches for one optimiser step, and the passes that add their gradients up.

    Args:
        at_old_weights: the forward pass still reads the weights of the rollout's start. It then
            gives the old log-probs, so the gap comes from the very pass that carries the gradient.

    Attributes:
        sums: of the objective's terms over all ranks, once `run` has returned.
        gradient_scale: the factor that the gradients then carry.
    """

    def __init__(
        self,
        passes: Passes,
        objective: Objective,
        rollouts: Sequence[Rollout],
        at_old_weights: bool,
    ) -> None:
        self.at_old_weights = at_old_weights
        self.gradient_scale = 1.0
        self.sums: defaultdict[str, float] = defaultdict(float)
        self._passes = passes
        self._objective = objective
        self._own_sums: dict[str, Tensor] = {}
        rollouts = [rollout for rollout in rollouts if rollout.num_sampled]
        self._learning = self._arrange([r for r in rollouts if objective.has_gradient(r)])
        idle = [rollout for rollout in rollouts if not objective.has_gradient(rollout)]
        self._idle = passes.own(passes.rounds(idle))

    @property
    def batches(self) -> list[MicroBatch]:
        return [*self._learning, *self._idle]

    def run(self) -> dict[str, float]:
        """Adds to the parameters' gradients, and returns the objective's figures."""
        divisors = self._divisors(self.batches)
        self._run_passes(divisors)
        if self.at_old_weights:
            self._passes.set_old_log_probs(self._idle)
        own = {name: total.item() for name, total in self._own_sums.items()}
        for sums in self._passes.ranks.gather(own):
            for name, total in sums.items():
                self.sums[name] += total
        return self._objective.figures(self.sums, divisors)

    def _arrange(self, rollouts: Sequence[Rollout]) -> list[MicroBatch]:
        self._rounds = self._passes.rounds(rollouts)
        return self._passes.own(self._rounds)

    def _run_passes(self, divisors: Divisors) -> None:
        self._passes.expect(len(self._rounds))
        for batch in self._learning:
            self._backward(batch, self._forward(batch), divisors)
        self._passes.catch_up()

    def _forward(self, batch: MicroBatch) -> Live:
        live = self._passes.forward(batch, self._objective.needs_entropy)
        if self.at_old_weights:
            batch.old_log_probs = live.log_probs.detach()
        else:
            drift = (live.log_probs.detach() - batch.old_log_probs).abs()
            self._add(drift=drift.sum(), drifted_tokens=torch.tensor(len(drift)))
        return live

    def _backward(self, batch: MicroBatch, live: Live, divisors: Divisors) -> None:
        terms = self._objective.terms(batch, live, divisors)
        self._passes.backward(self.gradient_scale * terms["loss"])
        self._add(**terms)

    def _add(self, **terms: Tensor) -> None:
        """Sums stay on the device, so that no micro-batch waits for the one before."""
        for name, term in terms.items():
            self._own_sums[name] = self._own_sums.get(name, 0) + term.detach().double()

    def _divisors(self, batches: Sequence[MicroBatch]) -> Divisors:
        """Those of all ranks' `batches`."""
        ranks = self._passes.ranks
        normalizers = torch.zeros(3, dtype=torch.float64, device=self._passes.device)
        for batch in batches:
            normalizers += self._objective.normalizers(batch)
        tokens = sum(ranks.gather(sum(batch.num_tokens for batch in batches)))
        return Divisors(max(tokens, 1), ranks.sum(normalizers))
