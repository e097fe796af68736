"""What a reward says of an answer, and the figures that sum many of them up."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from minite.rewards.answers import Answer


@dataclass(frozen=True)
class Score:
    value: float | None
    """None if the answer could not be scored."""
    parts: dict[str, float] = field(default_factory=dict)
    """What else the function returned or logged, and each of several rewards by its name."""
    timed_out: bool = False

    @property
    def is_right(self) -> bool:
        return self.parts.get("acc", self.value or 0) >= 1


def mean_of_known(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return fmean(known) if known else math.nan


def summarise(scores: Sequence[Score]) -> dict[str, float]:
    keys = dict.fromkeys(key for score in scores for key in score.parts)
    return {
        "reward": mean_of_known(score.value for score in scores),
        **{f"reward_{key}": mean_of_known(s.parts.get(key) for s in scores) for key in keys},
        "reward_unscored": sum(score.value is None for score in scores),
        "reward_timeouts": sum(score.timed_out for score in scores),
    }


def summarise_answers(answers: Sequence[Answer]) -> dict[str, float]:
    figures = {
        "length": fmean(answer.length for answer in answers),
        "truncated_share": fmean(answer.truncated for answer in answers),
    }
    if endings := [answer.episode.ending for answer in answers if answer.episode]:
        figures["turns"] = fmean(answer.turns for answer in answers)
        figures["turn_limit_share"] = fmean(ending == "turns" for ending in endings)
    return figures


def scored_groups(scores: Sequence[Score], n: int) -> list[list[Score]]:
    """The scored answers of each prompt that has any."""
    groups = (scores[start : start + n] for start in range(0, len(scores), n))
    return [known for group in groups if (known := [s for s in group if s.value is not None])]


def pass_at_n(scores: Sequence[Score], n: int) -> float:
    """The share of prompts with a right answer among their `n`."""
    return mean_of_known(any(s.is_right for s in group) for group in scored_groups(scores, n))


def answer_record(answer: Answer, score: Score | None = None) -> dict[str, Any]:
    """One line of a file of saved answers."""
    record: dict[str, Any] = {
        "source": answer.example.source.name or answer.example.source.path,
        "prompt": answer.example.prompt,
        "label": answer.example.label,
        "answer": answer.text,
        "length": answer.length,
        "truncated": answer.truncated,
    }
    if episode := answer.episode:
        record |= {"prompt": episode.prompt, "messages": episode.messages, "ending": episode.ending}
    if score is not None:
        record |= {"reward": score.value} | {f"reward_{k}": v for k, v in score.parts.items()}
    return record
