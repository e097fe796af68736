"""One line of a benchmark's results."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from minite.support.race import Timing


class Row(NamedTuple):
    name: str
    ours: Timing
    baseline: Timing

    @property
    def speedup(self) -> float | None:
        ours, baseline = self.ours.median, self.baseline.median
        return baseline.seconds / ours.seconds if ours and baseline else None

    def to_dict(self) -> dict[str, Any]:
        """Times are in seconds. A side that failed has None."""
        result: dict[str, Any] = {"name": self.name, "speedup": self.speedup}
        for side, timing in (("ours", self.ours), ("baseline", self.baseline)):
            result[side] = timing.median and timing.median.seconds
            result[f"{side}_name"] = timing.name
            result[f"{side}_failure"] = timing.failure
            result[f"{side}_spread"] = timing.spread
            result[f"{side}_details"] = dict(timing.median.details) if timing.median else {}
        return result

    def __str__(self) -> str:
        speedup = "no ratio" if self.speedup is None else f"{self.speedup:.2f}x"
        return f"{self.name} | {speedup} | {_describe(self.ours)} | {_describe(self.baseline)}"


def compare(case: str, ours: Sequence[Timing], baselines: Sequence[Timing]) -> Iterator[Row]:
    for timing in ours:
        for baseline in baselines:
            yield Row(f"{case} {timing.name} vs {baseline.name}", timing, baseline)


def relative_error(ours: Tensor, baseline: Tensor) -> float:
    """Relative RMS difference, to show that both sides computed the same thing."""
    return ((ours.float() - baseline.float()).norm() / baseline.float().norm()).item()


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


def _describe(timing: Timing) -> str:
    if timing.median is None:
        return str(timing.failure)
    spread = "" if timing.spread is None else f" (spread {timing.spread:.1%})"
    details = "".join(f" {key}={value:.5g}" for key, value in timing.median.details.items())
    return format_seconds(timing.median.seconds) + spread + details
