"""What a run tells of itself: the logs in its folder, the trackers and the terminal."""

import math
import resource
import sys
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from minite.data.prompts import Prompts
from minite.distributed.ranks import Ranks
from minite.rollout.batches import Rollout
from minite.rollout.trajectory import Trajectory
from minite.runs.folder import RunFolder
from minite.runs.histogram import gap_histogram
from minite.support.json_values import json_safe
from minite.training.config import TrainConfig
from minite.training.console import Display
from minite.training.health import Health
from minite.training.monitor import Monitor
from minite.training.rollouts import Experience
from minite.training.trackers import Track

# Enough to read, without a log that grows by megabytes a step.
_MAX_SAMPLE_TOKENS = 2048
_PHASES = ("rollout", "reward", "update", "sync")


class Journal:
    """Goes on from the logs that the folder holds. `aligned` makes any gap a fault."""

    def __init__(
        self,
        config: TrainConfig,
        folder: RunFolder,
        prompts: Prompts,
        trackers: list[Track],
        aligned: bool,
        ranks: Ranks,
    ) -> None:
        self.monitor = Monitor()
        self.health = Health(config.loss.mask_truncated)
        self._config = config
        self._folder = folder
        self._prompts = prompts
        self._trackers = trackers
        self._aligned = aligned
        self._ranks = ranks
        self._headline = "loss" if config.algorithm == "sft" else "reward"
        self._last: dict[str, Any] = {"step": 0, "elapsed": 0.0}
        self._largest_gap = 0.0
        self.evaluations = list(folder.read("eval"))
        for line in folder.read("metrics"):
            self._absorb(line)
        self._start = time.perf_counter() - self._last["elapsed"]
        self.display = Display(
            config.steps, self._last["step"], self._last["elapsed"], quiet=not ranks.leads
        )
        self.say = self.display.say

    def has_evaluated(self, step: int) -> bool:
        return bool(self.evaluations) and self.evaluations[-1]["step"] == step

    def record_evaluation(self, step: int, figures: dict[str, float]) -> None:
        self.evaluations.append({"step": step, **figures})
        self._folder.append("eval", self.evaluations[-1])
        self._track(step, {f"eval_{name}": value for name, value in figures.items()})
        for source, _ in self._config.validation_data.sources():
            mean = figures[f"{self._headline}/{source.name}" if source.name else self._headline]
            self.say(
                f"step {step}: mean {self._headline} {mean:.3f} on {source.name or source.path}"
            )

    def record_answers(self, step: int, answers: list[dict[str, Any]]) -> None:
        self._folder.append("eval_answers", *({"step": step, **answer} for answer in answers))

    def record_step(
        self,
        step: int,
        experience: Experience,
        update: dict[str, float],
        gaps: Mapping[Rollout, Tensor],
    ) -> None:
        figures = experience.metrics | update
        if self._config.algorithm != "sft":
            figures |= _zero_advantages(experience)
            self._folder.append("samples", {"step": step, **self._samples(experience, gaps)})
        figures |= self._costs(experience, figures)
        line = json_safe({"step": step, **figures})
        self._folder.append("metrics", line)
        self._track(step, figures)
        latest = (
            {"validation": self.evaluations[-1].get(self._headline)} if self.evaluations else {}
        )
        self.display.show_step(step, figures | {k: v for k, v in latest.items() if v is not None})
        for warning in self._absorb(line) + self._faults(figures):
            self.say(f"warning, step {step}: {warning}")

    def summary(self) -> dict[str, Any]:
        summary = {
            "steps": self._last["step"],
            self._headline: self._last.get(self._headline),
            "gap_max_abs": self._largest_gap,
            "elapsed": self._last["elapsed"],
            "model": str(self._folder.model),
        }
        if self.evaluations:
            summary["eval_first"] = self.evaluations[0].get(self._headline)
            summary["eval_last"] = self.evaluations[-1].get(self._headline)
        return summary

    def _absorb(self, line: dict[str, Any]) -> list[str]:
        self._last = line
        gap = line.get("gap_max_abs", 0.0)
        self._largest_gap = max(self._largest_gap, math.inf if gap is None else gap)
        return self.monitor.observe(line) + self.health.observe(line)

    def _costs(self, experience: Experience, figures: dict[str, float]) -> dict[str, float]:
        """The speed is of the answer tokens trained on, without validation and saving."""
        seconds = sum(figures.get(f"time_{phase}", 0) for phase in _PHASES)
        return {
            "tokens_per_second": sum(r.num_sampled for r in experience.rollouts) / seconds,
            "peak_memory_bytes": max(self._ranks.gather(_take_peak_bytes(self._ranks.device))),
            "elapsed": time.perf_counter() - self._start,
        }

    def _faults(self, figures: dict[str, float]) -> list[str]:
        faults = []
        if self._aligned and figures.get("gap_max_abs", 0) != 0:
            faults.append("this recipe should have no gap. `minite gap --align` finds its source")
        if count := figures.get("reward_timeouts"):
            faults.append(f"the reward ran into its limit on {count} answers")
        if count := figures.get("reward_unscored"):
            faults.append(f"{count} answers have no reward, and were left out of the update")
        if figures.get("groups") == 0 and self._config.rollout.dynamic_sampling:
            faults.append("dynamic sampling found no group whose rewards differ")
        return faults

    def _track(self, step: int, figures: dict[str, float]) -> None:
        for track in self._trackers:
            track(step, {name: value for name, value in figures.items() if math.isfinite(value)})

    def _samples(self, experience: Experience, gaps: Mapping[Rollout, Tensor]) -> dict[str, Any]:
        """The gap's histogram, and answers from evenly spaced places in the batch."""
        drawn = [one for one in experience.rollouts if isinstance(one, Trajectory)]
        count = min(self._config.log.samples, len(drawn))
        chosen = [drawn[index * len(drawn) // count] for index in range(count)]
        samples = [self._sample(one, gaps.get(one)) for one in chosen]
        all_gaps = torch.cat([*gaps.values(), torch.zeros(0)])
        return {"gap_histogram": gap_histogram(all_gaps.numpy()), "samples": samples}

    def _sample(self, one: Trajectory, gaps: Tensor | None) -> dict[str, Any]:
        example, episode = one.answer.example, one.answer.episode
        return {
            "prompt": (example._replace(prompt=episode.prompt) if episode else example).text,
            "label": example.label,
            "reward": one.reward,
            "advantage": one.advantage,
            "length": one.num_sampled,
            "tokens": self._prompts.pieces(one.tokens[:_MAX_SAMPLE_TOKENS]),
            "gaps": [] if gaps is None else _rounded(gaps),
            **({"spans": one.spans, "ending": episode.ending} if episode else {}),
        }


def _rounded(gaps: Tensor) -> list[float]:
    return [float(f"{gap:.3g}") for gap in gaps[:_MAX_SAMPLE_TOKENS].tolist()]


def _zero_advantages(experience: Experience) -> dict[str, float]:
    are_zero = [rollout.advantage == 0 for rollout in experience.rollouts]
    return {"zero_advantage_share": sum(are_zero) / len(are_zero) if are_zero else 1.0}


def _take_peak_bytes(device: torch.device) -> int:
    """Of a GPU's tensors since the last call, or else of the process since it began."""
    if device.type != "cuda":
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak
