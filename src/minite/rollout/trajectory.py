"""The one record of an answer or an episode, from the engine to the learner and the logs."""

from dataclasses import dataclass
from itertools import groupby

from torch import Tensor

from minite.rewards import Answer, Score
from minite.rollout.batches import Rollout


@dataclass(frozen=True, eq=False, kw_only=True)
class Trajectory(Rollout):
    """A rollout with what it reads as and, once it is scored, what it earned."""

    entropy: Tensor
    """Of each sampled token."""
    answer: Answer
    score: Score = Score(None)  # noqa: RUF009 (it is frozen)

    @property
    def reward(self) -> float:
        assert self.score.value is not None, "unscored answers never reach the learner"
        return self.score.value

    @property
    def spans(self) -> list[int]:
        """The lengths of its runs of tokens: sampled, given, sampled and so on."""
        mask = self.sampled or [True] * len(self.tokens)
        return [len(list(run)) for _, run in groupby(mask)]
