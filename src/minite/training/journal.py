"""What a run tells of itself: the logs in its folder, the trackers and the terminal."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from minite.data.prompts import Prompts
from minite.rollout.batches import Rollout
from minite.runs.folder import RunFolder
from minite.runs.histogram import gap_histogram
from minite.support.json_values import json_safe
from minite.training.config import TrainConfig
from minite.training.monitor import Monitor
from minite.training.rollouts import Experience
from minite.training.trackers import Track

# Enough to read, without a log that grows by megabytes a step.
_MAX_SAMPLE_TOKENS = 2048


class Journal:
    """Goes on from the logs that the folder holds. `aligned` makes any gap a fault."""

    def __init__(
        self,
        config: TrainConfig,
        folder: RunFolder,
        prompts: Prompts,
        trackers: list[Track],
        aligned: bool,
        quiet: bool = False,
    ) -> None:
        self.monitor = Monitor()
        self._config = config
        self._folder = folder
        self._prompts = prompts
        self._trackers = trackers
        self._aligned = aligned
        self._console = Console(
            stderr=True, markup=False, highlight=False, soft_wrap=True, quiet=quiet
        )
        self._last: dict[str, Any] = {"step": 0, "elapsed": 0.0}
        self._largest_gap = 0.0
        self._evaluations = list(folder.read("eval"))
        for line in folder.read("metrics"):
            self._absorb(line)
        self._start = time.perf_counter() - self._last["elapsed"]
        self._bar = Progress(
            MofNCompleteColumn(),
            BarColumn(bar_width=16),
            TimeRemainingColumn(compact=True),
            TextColumn("{task.description}", markup=False),
            console=self._console,
        )
        self._task = self._bar.add_task("", total=config.steps, completed=self._last["step"])

    def show_progress(self, until: ExitStack) -> None:
        if self._console.is_terminal and not self._console.quiet:
            until.enter_context(self._bar)

    def say(self, text: str) -> None:
        self._console.print(text)

    def has_evaluated(self, step: int) -> bool:
        return bool(self._evaluations) and self._evaluations[-1]["step"] == step

    def record_evaluation(self, step: int, figures: dict[str, float]) -> None:
        self._evaluations.append({"step": step, **figures})
        self._folder.append("eval", self._evaluations[-1])
        self._track(step, {f"eval_{name}": value for name, value in figures.items()})
        self.say(f"step {step}: mean reward {figures['reward']:.3f} on {self._config.eval.path}")

    def record_answers(self, step: int, answers: list[dict[str, Any]]) -> None:
        for answer in answers:
            self._folder.append("eval_answers", {"step": step, **answer})

    def record_step(
        self,
        step: int,
        experience: Experience,
        update: dict[str, float],
        gaps: Mapping[Rollout, Tensor],
    ) -> None:
        figures = experience.metrics | update | {"elapsed": time.perf_counter() - self._start}
        line = json_safe({"step": step, **figures})
        self._folder.append("samples", {"step": step, **self._samples(experience, gaps)})
        self._folder.append("metrics", line)
        self._track(step, figures)
        status = (
            f"reward {figures['reward']:.3f}  entropy {figures['entropy']:.2f}  "
            f"length {figures['length']:.1f}  max gap {figures['gap_max_abs']:.3g}"
        )
        if "drift_mean_abs" in figures:
            status += f"  drift of later updates {figures['drift_mean_abs']:.3g}"
        self._bar.update(self._task, completed=step, description=status)
        if not self._console.is_terminal:
            self.say(f"step {step}/{self._config.steps}  {status}")
        for warning in self._absorb(line) + self._faults(figures):
            self.say(f"warning, step {step}: {warning}")

    def summary(self) -> dict[str, Any]:
        summary = {
            "steps": self._last["step"],
            "reward": self._last.get("reward"),
            "gap_max_abs": self._largest_gap,
            "elapsed": self._last["elapsed"],
            "model": str(self._folder.model),
        }
        if self._evaluations:
            summary["eval_first"] = self._evaluations[0]["reward"]
            summary["eval_last"] = self._evaluations[-1]["reward"]
        return summary

    def _absorb(self, line: dict[str, Any]) -> list[str]:
        self._last = line
        gap = line["gap_max_abs"]
        self._largest_gap = max(self._largest_gap, math.inf if gap is None else gap)
        return self.monitor.observe(line)

    def _faults(self, figures: dict[str, float]) -> list[str]:
        faults = []
        if not math.isfinite(figures["grad_norm"]):
            faults.append("the loss or its gradient was not finite, so the update was skipped")
        if self._aligned and figures["gap_max_abs"] != 0:
            faults.append("this recipe should have no gap. `minite gap --align` finds its source")
        if count := figures["reward_timeouts"]:
            faults.append(f"the reward ran into its limit on {count} answers")
        if count := figures.get("reward_unscored"):
            faults.append(f"{count} answers have no reward, and were left out of the update")
        if not figures["groups"] and self._config.rollout.dynamic_sampling:
            faults.append("dynamic sampling found no group whose rewards differ")
        return faults

    def _track(self, step: int, figures: dict[str, float]) -> None:
        for track in self._trackers:
            track(step, {name: value for name, value in figures.items() if math.isfinite(value)})

    def _samples(self, experience: Experience, gaps: Mapping[Rollout, Tensor]) -> dict[str, Any]:
        """The gap's histogram, and answers from evenly spaced places in the batch."""
        pairs = zip(experience.rollouts, experience.scored, strict=True)
        measured = [(rollout, scored) for rollout, scored in pairs if rollout in gaps]
        count = min(self._config.log.samples, len(measured))
        chosen = [measured[index * len(measured) // count] for index in range(count)]
        samples = [
            {
                "prompt": scored.answer.example.text,
                "label": scored.answer.example.label,
                "reward": scored.reward,
                "advantage": rollout.advantage,
                "length": len(rollout.tokens),
                "tokens": self._prompts.pieces(rollout.tokens[:_MAX_SAMPLE_TOKENS]),
                "gaps": [
                    float(f"{gap:.3g}") for gap in gaps[rollout][:_MAX_SAMPLE_TOKENS].tolist()
                ],
            }
            for rollout, scored in chosen
        ]
        all_gaps = torch.cat([*gaps.values(), torch.zeros(0)])
        return {"gap_histogram": gap_histogram(all_gaps.numpy()), "samples": samples}
