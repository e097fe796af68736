"""Watches a run's metrics for signs that came before published collapses. It is a heuristic."""

from statistics import fmean
from typing import Any

WINDOW_STEPS = 25
EARLY_WINDOWS = 2
GAP_FACTOR = 1.5
ASYMMETRY_FACTOR = 1.3
ENTROPY_FACTOR = 2.0

_KEYS = ("gap_mean_abs", "gap_p05", "gap_q1", "gap_q3", "entropy")
Steps = list[dict[str, float]]


class Monitor:
    """Its state follows from the metrics alone, so a resumed run shows it the old ones again."""

    def __init__(self) -> None:
        self._early: Steps = []
        self._window: Steps = []

    @property
    def tail_threshold(self) -> float | None:
        """The gap's 5% quantile, averaged over the first window and then fixed."""
        first = self._early[:WINDOW_STEPS]
        return fmean(step["gap_p05"] for step in first) if first else None

    def observe(self, metrics: dict[str, Any]) -> list[str]:
        """Takes a step's metrics as they are logged. At the end of a window, returns warnings."""
        step: dict[str, Any] = {key: metrics.get(key) for key in _KEYS}
        if None in step.values():
            return []
        if len(self._early) < EARLY_WINDOWS * WINDOW_STEPS:
            self._early.append(step)
            return []
        self._window.append(step)
        if len(self._window) < WINDOW_STEPS:
            return []
        early, now = _summary(self._early), _summary(self._window)
        self._window = []
        moved = {
            "the mean gap": now[0] > GAP_FACTOR * early[0],
            "the asymmetry ratio": now[1] > ASYMMETRY_FACTOR * early[1] > 0,
            "entropy": not early[2] / ENTROPY_FACTOR <= now[2] <= early[2] * ENTROPY_FACTOR,
        }
        return [
            f"{name} has {'risen' if new > old else 'fallen'} from {old:.3g} early in the run to "
            f"{new:.3g} over the last {WINDOW_STEPS} steps"
            for (name, has_moved), old, new in zip(moved.items(), early, now, strict=True)
            if has_moved
        ]


def _summary(steps: Steps) -> tuple[float, float, float]:
    mean = {key: fmean(step[key] for step in steps) for key in _KEYS}
    asymmetry = mean["gap_q3"] / mean["gap_q1"] if mean["gap_q1"] else 0.0
    return mean["gap_mean_abs"], asymmetry, mean["entropy"]
