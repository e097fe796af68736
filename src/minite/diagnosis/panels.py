"""Which curves the report draws. A figure that stayed 0 is only named."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minite.support.terminal import printable

# For each log, patterns of its keys in the order of drawing, with titles that take their groups.
_TITLES = (
    ("metrics", "reward", "Reward"),
    ("eval", "reward", "Validation reward"),
    ("eval", "reward/(.+)", "Validation: {}"),
    ("eval", "pass_at_n", "Validation pass@n"),
    ("eval", "loss", "Validation loss"),
    ("eval", "loss/(.+)", "Validation loss: {}"),
    ("metrics", "reward/(.+)", "Reward on {}"),
    ("metrics", "reward_(?!unscored$|timeouts$)([^/]+)", "Reward: {}"),
    ("metrics", "loss", "Loss"),
    ("metrics", "entropy", "Entropy (nats)"),
    ("metrics", "length", "Answer length (tokens)"),
    ("metrics", "truncated_share", "Truncated answers (share)"),
    ("metrics", "turns", "Turns"),
    ("metrics", "turn_limit_share", "Episodes at the turn limit (share)"),
    ("metrics", "zero_advantage_share", "Zero advantage (share)"),
    ("metrics", "reward_unscored", "Unscored answers"),
    ("metrics", "grad_norm", "Gradient norm"),
    ("metrics", "lr", "Learning rate"),
    ("metrics", "kl", "KL to the reference"),
    ("metrics", "teacher_kl", "KL to the teacher"),
    ("metrics", "clip_share", "Clipped tokens (share)"),
    ("metrics", "drift_mean_abs", "Drift of later updates"),
    ("metrics", "drift_(?!mean_abs$)(.+)", "Drift: {}"),
    ("metrics", "gap_mean_abs", "Mean |gap|"),
    ("metrics", "gap_max_abs", "Largest |gap|"),
    ("metrics", "gap_asymmetry", "Asymmetry ratio"),
    ("metrics", "tokens_per_second", "Tokens a second"),
    ("metrics", "time_rollout", "Rollout (s)"),
    ("metrics", "time_update", "Update (s)"),
    ("metrics", "peak_memory_bytes", "Peak memory (GiB)"),
)
MAX_OF_A_KIND = 12


class Panel(NamedTuple):
    log: str
    key: str
    title: str


@dataclass(frozen=True)
class Curves:
    name: str
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    histogram: np.ndarray
    changed_at: Sequence[int] = ()
    """The steps after which the run changed its course."""

    def lines(self, log: str) -> list[dict[str, Any]]:
        return self.evaluations if log == "eval" else self.metrics

    def column(self, key: str) -> np.ndarray:
        return np.array([line.get(key) for line in self.metrics], float)

    def points(self, panel: Panel) -> tuple[np.ndarray, np.ndarray]:
        """Steps and values. A value that was not finite is NaN."""
        lines = [line for line in self.lines(panel.log) if panel.key in line]
        steps, values = (np.array([x[key] for x in lines], float) for key in ("step", panel.key))
        return steps, values / (2**30 if panel.key.endswith("_bytes") else 1)


def choose_panels(runs: Sequence[Curves]) -> tuple[list[Panel], list[Panel], list[Panel]]:
    """Those to draw, those that are 0 throughout, and those for which there is no room."""
    keys = {
        log: dict.fromkeys(key for run in runs for line in run.lines(log) for key in line)
        for log in ("metrics", "eval")
    }
    if "reward" in keys["metrics"]:  # A policy loss says little: with equal lengths it is 0.
        keys["metrics"].pop("loss", None)
    drawn: list[Panel] = []
    zero: list[Panel] = []
    surplus: list[Panel] = []
    for log, pattern, title in _TITLES:
        matches = filter(None, (re.fullmatch(pattern, key) for key in keys[log]))
        panels = [
            Panel(log, match[0], printable(title.format(*match.groups()))) for match in matches
        ]
        surplus += panels[MAX_OF_A_KIND:]
        for panel in panels[:MAX_OF_A_KIND]:
            is_zero = not any(run.points(panel)[1].any() for run in runs)
            (zero if is_zero and panel.key != "reward" else drawn).append(panel)
    return drawn, zero, surplus
