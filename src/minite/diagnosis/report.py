"""One HTML page about one or more runs. It has no script, and loads nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from minite.diagnosis import plots
from minite.diagnosis.panels import Curves, choose_panels
from minite.runs.changes import alters_course, in_words
from minite.runs.folder import RunFolder
from minite.support.errors import InputError
from minite.support.settings import flatten
from minite.support.terminal import printable
from minite.training.health import Health
from minite.training.monitor import Monitor

_SAMPLED_STEPS = 4
_STRONGEST_COLOUR_AT = 1.0


@dataclass(frozen=True)
class _Run:
    curves: Curves
    settings: dict[str, Any]
    samples: list[dict[str, Any]]
    warnings: list[str]
    changes: list[str]


def render_report(paths: Sequence[str | Path]) -> str:
    names = [Path(path).resolve().name for path in paths]
    if len(set(names)) < len(names):
        names = [str(path) for path in paths]
    runs = [
        _read_run(RunFolder(path), printable(name)) for path, name in zip(paths, names, strict=True)
    ]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = {key: [run.settings.get(key) for run in runs] for key in keys}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"colour": _colour, "figure": _figure}
    curves = [run.curves for run in runs]
    drawn, zero, surplus = choose_panels(curves)
    has_gap = any(panel.key == "gap_max_abs" for panel in drawn)
    return environment.get_template("report.html.j2").render(
        runs=runs,
        settings=settings,
        differing=[key for key, row in settings.items() if row.count(row[0]) < len(row)],
        drawn=drawn,
        zero=[panel for panel in zero if not panel.key.startswith("gap_")],
        surplus=surplus,
        gap_is_zero=any(panel.key == "gap_max_abs" for panel in zero),
        by_step=plots.draw_curves(curves, drawn, "step"),
        by_time=plots.draw_curves(curves, drawn, "elapsed"),
        histogram=has_gap and plots.draw_histogram(curves),
        zip=zip,
    )


def _read_run(folder: RunFolder, name: str) -> _Run:
    manifest = folder.read_manifest() if folder.path.is_dir() else None
    if manifest is None:
        raise InputError(f"{folder.path} is not a run's folder: it has no run.json")
    metrics = list(folder.read("metrics"))
    if not metrics:
        raise InputError(f"the run in {folder.path} has not finished a step yet")
    shown = set(np.linspace(1, metrics[-1]["step"], _SAMPLED_STEPS).round())
    monitor, health, histogram, samples = Monitor(), Health(), 0, []
    try:
        for line in folder.read("samples"):
            histogram += np.array(line["gap_histogram"])
            if line["step"] in shown:
                samples += [
                    {"step": line["step"], **sample, "turns": _turns(sample)}
                    for sample in line["samples"]
                ]
        warnings = [
            f"Step {line['step']}: {text.removesuffix('.')}"
            for line in metrics
            for text in monitor.observe(line) + health.observe(line)
        ]
        changes = list(filter(alters_course, manifest.get("changes", [])))
        told = [f"After step {change['step']}, changed {in_words(change)}" for change in changes]
        settings = dict(flatten(manifest["config"]))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the logs in {folder.path} are damaged: {error!r}") from error
    changed_at = sorted({change["step"] for change in changes})
    curves = Curves(name, metrics, list(folder.read("eval")), np.asarray(histogram), changed_at)
    return _Run(curves, settings, samples, warnings, told)


def _turns(sample: dict[str, Any]) -> list[tuple[list[str], list[float]]]:
    """Runs of tokens with their gaps. The model's turns and what it was given alternate."""
    tokens, gaps = iter(sample["tokens"]), iter(sample["gaps"])
    runs = [
        (list(islice(tokens, size)), [] if place % 2 else list(islice(gaps, size)))
        for place, size in enumerate(sample.get("spans", [len(sample["tokens"])]))
    ]
    return [run for run in runs if run[0]]


def _colour(gap: float | None) -> str:
    """Red where the learner finds a token less likely than the sampler did, blue where more."""
    size = 1.0 if gap is None else math.sqrt(min(abs(gap) / _STRONGEST_COLOUR_AT, 1))
    return f"rgba({'33,102,172' if gap and gap > 0 else '214,47,39'},{0.65 * size:.2f})"


def _figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.3g}"
