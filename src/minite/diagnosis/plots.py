"""The report's pictures, as data URLs of SVG files."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from minite.diagnosis.panels import Curves, Panel
from minite.runs.histogram import SIZE_EDGES, ZERO_BIN

_COLUMNS = 4
_LONGEST_TITLE = 32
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


@matplotlib.rc_context(_STYLE)
def draw_curves(runs: Sequence[Curves], panels: Sequence[Panel], x_key: str) -> str:
    """`x_key` is "step" or "elapsed"."""
    unit, label = 1, "step"
    if x_key == "elapsed":
        longest = max(run.column(x_key)[-1] for run in runs)
        unit, label = (3600, "hours") if longest > 7200 else (60, "minutes")
    num_rows = -(-len(panels) // _COLUMNS)
    figure = Figure(figsize=(11, 0.6 + 1.75 * num_rows), layout="constrained")
    grid = [figure.add_subplot(num_rows, _COLUMNS, place + 1) for place in range(len(panels))]
    end = max(run.column(x_key)[-1] for run in runs) / unit
    for axes, panel in zip(grid, panels, strict=True):
        cut = panel.title[:_LONGEST_TITLE]
        axes.set_title(cut if cut == panel.title else f"{cut[:-1]}\u2026")
        for index, run in enumerate(runs):
            by_step = [0, *run.column("step")], [0, *run.column(x_key) / unit]
            steps, values = run.points(panel)
            dots = "." * (panel.log == "eval" or len(steps) == 1)
            axes.plot(np.interp(steps, *by_step), values, color=f"C{index}", lw=1.3, marker=dots)
            for place in np.interp(run.changed_at, *by_step):
                axes.axvline(place, color=f"C{index}", lw=0.8, ls=":")
        if not panel.key.startswith(("reward", "loss")) and axes.dataLim.ymin >= 0:
            top = 1.05 * axes.dataLim.ymax if 0 < axes.dataLim.ymax < np.inf else 1
            axes.set_ylim(-0.03 * top, top)
        axes.set_xlim(-0.03 * end, 1.03 * end)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=x_key == "step"))
        axes.yaxis.set_major_formatter("{x:g}")
    for axes in grid[-_COLUMNS:]:
        axes.set_xlabel(label)
    return _finish(figure, [Line2D([], [], color=f"C{i}") for i in range(len(runs))], runs)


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
