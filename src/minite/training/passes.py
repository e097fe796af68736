"""Forward and backward passes over micro-batches, in step with the other ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minite.distributed.ranks import Ranks
from minite.rollout.batches import Rollout
from minite.training.balance import deal
from minite.training.batches import MicroBatch

Round = Sequence[Sequence[Rollout]]
"""The micro-batches that run together, one for each rank. Some may be empty."""


class Live(NamedTuple):
    """What the weights being trained give each sampled token of a micro-batch."""

    log_probs: Tensor
    entropy: Tensor | None = None


class Passes:
    """FSDP2's backward pass is a collective, so every rank runs one for each round."""

    def __init__(self, model: Any, temperature: float, max_tokens: int, ranks: Ranks) -> None:
        self.model = model
        self.ranks = ranks
        self.device: torch.device = next(model.parameters()).device
        self._temperature = temperature
        self._max_tokens = max_tokens
        self._rounds_left = 0

    def rounds(self, rollouts: Sequence[Rollout]) -> list[Round]:
        return list(zip(*deal(rollouts, self._max_tokens, self.ranks.size), strict=True))

    def own(self, rounds: Sequence[Round]) -> list[MicroBatch]:
        batches = (each[self.ranks.rank] for each in rounds)
        return [MicroBatch(batch, self.device) for batch in batches if batch]

    def forward(self, batch: MicroBatch, with_entropy: bool = False) -> Live:
        options: dict[str, Any] = {"temperature": self._temperature}
        if batch.rollouts[0].routes is not None:
            options["routes"] = [rollout.routes for rollout in batch.rollouts]
        if not with_entropy:
            return Live(
                batch.of_sampled(self.model.log_probs(batch.prompts, batch.responses, **options))
            )
        scores = self.model.score(batch.prompts, batch.responses, entropy_gradient=True, **options)
        return Live(batch.of_sampled(scores.log_probs), batch.of_sampled(scores.entropy))

    @torch.no_grad()
    def set_old_log_probs(self, batches: Sequence[MicroBatch]) -> None:
        for batch in batches:
            with self.ranks.together():  # Many in a row must not look like a hang.
                batch.old_log_probs = self.forward(batch).log_probs

    def expect(self, num_rounds: int) -> None:
        """Says how many backward passes come before the optimiser's next step."""
        self._rounds_left = num_rounds

    def backward(self, loss: Tensor) -> None:
        self._rounds_left -= 1
        if hasattr(self.model, "expect_more_passes"):  # It is sharded.
            self.model.expect_more_passes(self._rounds_left > 0)
        self.ranks.wait()  # Its first collective would wait too, but not count that as idle.
        loss.backward()

    def catch_up(self, rounds_left: int = 0) -> None:
        """Runs an empty pass for each round in which this rank had no work."""
        while self._rounds_left > rounds_left:
            self.backward(0 * self.model.log_probs([[0]], [[0]])[0].sum())
