"""The report's pictures, as data URLs of SVG files."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from minite.runs.histogram import SIZE_EDGES, ZERO_BIN

_PANELS = {
    "reward": "Reward (dots: validation)",
    "entropy": "Entropy (nats)",
    "length": "Answer length (tokens)",
    "gap_mean_abs": "Mean |gap|",
    "gap_max_abs": "Largest |gap|",
    "gap_asymmetry": "Asymmetry ratio",
    "time_rollout": "Rollout (s)",
    "time_update": "Update (s)",
    "time_sync": "Sync (s)",
}
_STYLE: Any = {
    "text.parse_math": False,  # A run's name is text, dollar signs and all.
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Curves:
    name: str
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    histogram: np.ndarray

    def column(self, key: str) -> np.ndarray:
        return np.array([line.get(key) for line in self.metrics], float)


@matplotlib.rc_context(_STYLE)
def draw_curves(runs: Sequence[Curves], x_key: str) -> str:
    """`x_key` is "step" or "elapsed"."""
    unit, label = 1, "step"
    if x_key == "elapsed":
        longest = max(run.column(x_key)[-1] for run in runs)
        unit, label = (3600, "hours") if longest > 7200 else (60, "minutes")
    figure = Figure(figsize=(11, 6.6), layout="constrained")
    grid = figure.subplots(3, 3, sharex=True)
    for axes, (key, title) in zip(grid.flat, _PANELS.items(), strict=True):
        axes.set_title(title)
        for index, run in enumerate(runs):
            x = run.column(x_key) / unit
            axes.plot(x, run.column(key), color=f"C{index}", lw=1.3, marker="." * (len(x) == 1))
            if key == "reward":
                steps = [line["step"] for line in run.evaluations]
                places = np.interp(steps, [0, *run.column("step")], [0, *x])
                axes.plot(places, [line[key] for line in run.evaluations], "o", color=f"C{index}")
        if key != "reward":
            axes.set_ylim(bottom=-0.03 * axes.get_ylim()[1])
    for axes in grid[-1]:
        axes.set_xlabel(label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=x_key == "step"))
    return _finish(figure, grid[0, 1].lines, runs)


@matplotlib.rc_context(_STYLE)
def draw_histogram(runs: Sequence[Curves]) -> str:
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    axes = figure.subplots()
    width = 0.9 / len(runs)
    bars = []
    for index, run in enumerate(runs):
        places = np.arange(-ZERO_BIN, ZERO_BIN + 1) + (index + 0.5) * width - 0.45
        shares = run.histogram / max(run.histogram.sum(), 1)
        bars.append(axes.bar(places, shares, width, color=f"C{index}"))
    ticks = {0.0: "0"}
    for index, edge in list(enumerate(SIZE_EDGES))[::2]:
        ticks |= {index + 1.5: f"{edge:g}", -index - 1.5: f"-{edge:g}"}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(xlabel="learner minus sampler log-prob", ylabel="share of tokens")
    return _finish(figure, bars, runs)


def _finish(figure: Figure, handles: Any, runs: Sequence[Curves]) -> str:
    figure.legend(handles, [f" {run.name}" for run in runs], loc="outside upper left", ncols=5)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
