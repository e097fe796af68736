"""Times rivals in turn, so that a drifting clock or a busy machine hits all of them alike."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

# A rival for the place of baseline drops out once it is this much slower than the best of them.
_OUT_OF_THE_RACE = 1.1


class Trial(NamedTuple):
    seconds: float
    details: Mapping[str, float] = {}


Side = Callable[[], Trial]


@dataclass
class Timing:
    name: str
    trials: list[Trial] = field(default_factory=list)
    """Empty if the side failed."""
    failure: str | None = None

    @property
    def median(self) -> Trial | None:
        ordered = sorted(self.trials, key=lambda trial: trial.seconds)
        return ordered[(len(ordered) - 1) // 2] if ordered else None

    @property
    def spread(self) -> float | None:
        """Slowest minus fastest trial, as a share of the median."""
        seconds = [trial.seconds for trial in self.trials]
        if self.median is None or len(seconds) < 2:
            return None
        return (max(seconds) - min(seconds)) / self.median.seconds


def race(
    ours: Mapping[str, Side], baselines: Sequence[Mapping[str, Side]], repeats: int
) -> tuple[list[Timing], list[Timing]]:
    """The timings of all of `ours`, and of the fastest side in each group of `baselines`."""
    groups = [
        [(Timing(name), side) for name, side in group.items()] for group in baselines if group
    ]
    own = [(Timing(name), side) for name, side in ours.items()]
    for _ in range(repeats):
        for timing, side in own + [entry for group in groups for entry in group]:
            if timing.failure is None:
                try:
                    timing.trials.append(side())
                except (RuntimeError, MemoryError) as error:
                    timing.trials.clear()
                    timing.failure = describe_failure(error)
        for group in groups:
            limit = _OUT_OF_THE_RACE * _seconds(_fastest(timing for timing, _ in group))
            group[:] = [(timing, side) for timing, side in group if _seconds(timing) <= limit]
    return [timing for timing, _ in own], [_fastest(t for t, _ in group) for group in groups]


def describe_failure(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "out of memory"
    return "failed: " + str(error).strip().partition("\n")[0]


def _seconds(timing: Timing) -> float:
    return timing.median.seconds if timing.median else float("inf")


def _fastest(timings: Iterable[Timing]) -> Timing:
    return min(timings, key=_seconds)
