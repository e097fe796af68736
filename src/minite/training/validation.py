"""Scores the policy on held-out prompts: before the first step, now and then, and at the end."""

from dataclasses import dataclass

from minite.data.prompts import Prompts
from minite.support.errors import InputError, suggest
from minite.training.config import TrainConfig
from minite.training.given_answers import GivenAnswers
from minite.training.journal import Journal
from minite.training.rollouts import Collector


@dataclass(frozen=True)
class Validation:
    config: TrainConfig
    held_out: Prompts | None
    collector: Collector | GivenAnswers
    journal: Journal

    def run_if_due(self, step: int) -> None:
        every = self.config.eval.every
        is_due = step in (0, self.config.steps) or (every and step % every == 0)
        if self.held_out and is_due and not self.journal.has_evaluated(step):
            figures, answers = self.collector.evaluate(self.held_out)
            self.journal.record_evaluation(step, figures)
            self.journal.record_answers(step, answers)

    def scores(self) -> dict[int, float]:
        """By step, the figure that `eval.keep_best` names, signed so that higher is better."""
        wanted, lines = self.config.eval.keep_best, self.journal.evaluations
        if not wanted or not lines:
            return {}
        key, sign = wanted.removeprefix("-"), -1 if wanted.startswith("-") else 1
        known = dict.fromkeys(name for line in lines for name in line)
        if key not in known:
            raise InputError(f"eval.keep_best: there is no figure '{key}'. {suggest(key, known)}")
        return {line["step"]: sign * line[key] for line in lines if line.get(key) is not None}
