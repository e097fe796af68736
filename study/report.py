"""The study's tables and curves, from whatever runs have ended."""

import importlib.util
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev

from study.jobs import Result
from study.settings import Arm, Setting

SERVED = ("W4A4", "W4A16", "BF16")
# Student's t at 97.5%, by degrees of freedom from 1.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)
_LONG_WINDOW = 100
_SMOOTHING_STEPS = 5


def paired_difference(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """The mean difference between runs of equal seeds, and half its 95% interval."""
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    if len(differences) < 2:
        return fmean(differences), math.inf
    t = _T[min(len(differences) - 2, len(_T) - 1)]
    return fmean(differences), t * stdev(differences) / math.sqrt(len(differences))


def write_report(setting: Setting, folder: Path) -> str:
    results = [json.loads(file.read_text()) for file in sorted(folder.glob("results/*.json"))]
    finals = {
        arm: {r["seed"]: r for r in results if (r.get("arm"), r.get("kind")) == (arm.name, "final")}
        for arm in setting.arms
    }
    finals = {arm: runs for arm, runs in finals.items() if runs}
    parts = [_main_table(setting, finals, results), _rates_table(results), *_long_runs(results)]
    text = "\n\n".join(filter(None, parts)) + "\n"
    (folder / "report.md").write_text(text)
    if finals and importlib.util.find_spec("matplotlib"):
        _draw_curves(finals, folder / "curves.svg")
    return text


def _main_table(
    setting: Setting, finals: dict[Arm, dict[int, Result]], results: list[Result]
) -> str:
    rows = [
        [
            f"{r['model']}, before RL",
            "",
            "",
            *(f"{100 * r['scores'][s]:.1f}" for s in SERVED),
            *[""] * 3,
        ]
        for r in results
        if "scores" in r and "arm" not in r
    ]
    for arm, runs in finals.items():
        baseline = next(other for other in setting.arms if other.start.model == arm.start.model)
        rivals = finals.get(baseline, {})
        scores = (fmean(run["scores"][served] for run in runs.values()) for served in SERVED)
        rows.append(
            [
                arm.name,
                len(runs),
                f"{next(iter(runs.values()))['lr']:.0e}",
                *(f"{100 * score:.1f}" for score in scores),
                *(_against(runs, rivals, served) for served in ("BF16", "W4A4")),
                f"{fmean(run['gap_mean_abs'] for run in runs.values()):.2g}",
            ]
        )
    versus = ["W4A4 minus BF16 training", "minus BF16 training, then W4A4"]
    return _table(["Arm", "Seeds", "LR", *SERVED, *versus, "Mean gap"], rows)


def _against(runs: dict[int, Result], rivals: dict[int, Result], served: str) -> str:
    seeds = sorted(runs.keys() & rivals.keys())
    if not seeds or (runs is rivals and served == "W4A4"):
        return ""
    ours = [runs[seed]["scores"]["W4A4"] for seed in seeds]
    mean, half = paired_difference(ours, [rivals[seed]["scores"][served] for seed in seeds])
    return f"{100 * mean:+.1f} ± {100 * half:.1f}"


def _rates_table(results: list[Result]) -> str:
    trials = [r for r in results if (r.get("arm"), r.get("kind")) == ("nvfp4", "tuning")]
    rows = [
        [f"{r['lr']:.0e}", f"{r['codes_changed']:.2%}", f"{100 * r['scores']['own']:.1f}"]
        for r in sorted(trials, key=lambda r: r["lr"])
    ]
    return _table(["LR of nvfp4", "FP4 codes changed in a step", "Tuning accuracy"], rows)


def _long_runs(results: list[Result]) -> Iterable[str]:
    for run in (r for r in results if r.get("kind") == "long"):
        rewards = run["rewards"]
        means = [fmean(rewards[i : i + _LONG_WINDOW]) for i in range(0, len(rewards), _LONG_WINDOW)]
        yield (
            f"Long run: {len(rewards)} steps, largest gap {run['gap_max_abs']:g}, final accuracy "
            f"{run['scores']['W4A4']:.1%}. Reward by {_LONG_WINDOW} steps: "
            + ", ".join(f"{mean:.2f}" for mean in means)
        )


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _draw_curves(finals: dict[Arm, dict[int, Result]], file: Path) -> None:
    import matplotlib
    import numpy as np
    from matplotlib.figure import Figure

    def panel_of(arm: Arm) -> str:
        if arm.start.model != "dense":
            return "Mixture of experts"
        return "Mismatch" if arm.sampler else "Zero gap"

    titles = list(dict.fromkeys(map(panel_of, finals)))
    figure = Figure(figsize=(4.2 * len(titles), 5.4), layout="constrained")
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for title, axes in zip(titles, panels, strict=True):
        for arm, runs in finals.items():
            is_baseline = arm.start.recipe == "bf16" and not arm.sampler
            if panel_of(arm) == title or (title == "Mismatch" and arm.name in ("bf16", "nvfp4")):
                mean = np.mean([run["rewards"] for run in runs.values()], axis=0)
                width = min(_SMOOTHING_STEPS, len(mean))
                curve = np.convolve(mean, np.ones(width) / width, "valid")
                style = {"color": "black", "linewidth": 2} if is_baseline else {"linewidth": 1.2}
                axes.plot(range(width, len(mean) + 1), curve, label=arm.name, **style)
        axes.set(title=title, xlabel="Step")
        axes.grid(alpha=0.25)
        axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(0, -0.15))
    panels[0].set_ylabel(f"Reward, mean of seeds and {_SMOOTHING_STEPS} steps")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
