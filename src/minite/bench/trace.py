"""Reads a Chrome trace from torch's profiler, and says where the time went."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Event = dict[str, Any]

_PREFIX = "minite::"
_NODE = "minite::BlockBackward"
_AUTOGRAD = "autograd::engine::evaluate_function"
_WHOLE_PHASES = ("optimizer", "sync")
_PHASES = ("rollout", "backward", *_WHOLE_PHASES)
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


class Work(NamedTuple):
    """A kernel, or on the CPU an operation."""

    name: str
    phase: str
    part: str
    seconds: float


class _Spans:
    """The outermost of some nested events, for look-up by time."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.events: list[Event] = []
        for event in sorted(events, key=lambda e: (e["ts"], -e["dur"])):
            if not self.events or event["ts"] >= _end(self.events[-1]):
                self.events.append(event)
        self._starts = [event["ts"] for event in self.events]

    def name_at(self, time: float) -> str | None:
        index = bisect_right(self._starts, time) - 1
        inside = index >= 0 and time <= _end(self.events[index])
        return self.events[index]["name"].removeprefix(_PREFIX) if inside else None


class TraceReader:
    """A kernel belongs to the named range that launched it. A graph replays kernels outside any
    range, so the reader remembers the kernels of earlier traces, in which they ran eagerly."""

    def __init__(self) -> None:
        self._parts: dict[object, str] = {}

    def read(self, events: Sequence[Event]) -> list[Work]:
        by_kind = defaultdict(list)
        for event in events:
            if event.get("ph") == "X":
                by_kind[event.get("cat")].append(event)
        host = by_kind["cpu_op"] + by_kind["user_annotation"]
        phases = _Spans(event for event in host if event["name"] in _PHASES)
        ours = [event for event in host if event["name"].startswith(_PREFIX)]
        ours = [event for event in ours if event["name"] != _NODE]
        autograd = _Spans(event for event in host if event["name"].startswith(_AUTOGRAD))
        ranges = _Spans(ours)
        launches = {
            event["args"].get("correlation"): event
            for event in by_kind["cuda_runtime"] + by_kind["cuda_driver"]
        }
        items = [event for kind in _DEVICE_WORK for event in by_kind[kind]]
        if not items:
            items = _Spans(ours + [e for e in host if e["name"].startswith("aten::")]).events

        work = []
        busy_until = 0.0
        for item in sorted(items, key=lambda event: event["ts"]):
            launch = launches.get(item["args"].get("correlation"), item)
            phase = phases.name_at(launch["ts"]) or "other"
            # The learner's range "backward" covers its forward passes too.
            if phase == "backward" and not autograd.name_at(launch["ts"]):
                phase = "forward"
            part = phase if phase in _WHOLE_PHASES else self._part(item, launch, ranges)
            # A kernel that starts early waits for the one before it. That time counts once.
            microseconds = max(0.0, _end(item) - max(item["ts"], busy_until))
            busy_until = max(busy_until, _end(item))
            work.append(Work(item["name"], phase, part, microseconds / 1e6))
        return work

    def _part(self, item: Event, launch: Event, ranges: _Spans) -> str:
        # One GEMM kernel may serve both the layers and the head; the grid tells them apart.
        exact = (item["name"], str(item["args"].get("grid")))
        if "GraphLaunch" in launch["name"]:
            return self._parts.get(exact) or self._parts.get(item["name"], "other")
        part = ranges.name_at(launch["ts"]) or "other"
        self._parts[exact] = self._parts[item["name"]] = part
        return part


def summarize(work: Sequence[Work], seconds: float, top: int) -> dict[str, Any]:
    """Seconds by part and phase, and the `top` kernels. What no kernel covers is idle time."""
    parts: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    kernels = defaultdict(list)
    for item in work:
        parts[item.part][item.phase] += item.seconds
        kernels[item.name, item.part].append(item.seconds)
    ranked = sorted(kernels.items(), key=lambda entry: -sum(entry[1]))
    return {
        "seconds": seconds,
        "idle": seconds - sum(item.seconds for item in work),
        "parts": {
            part: {"seconds": sum(phases.values()), "phases": dict(phases)}
            for part, phases in sorted(parts.items(), key=lambda entry: -sum(entry[1].values()))
        },
        "kernels": [
            {"name": name, "part": part, "count": len(times), "mean": sum(times) / len(times)}
            for (name, part), times in ranked[:top]
        ],
    }


def _end(event: Event) -> float:
    return event["ts"] + event["dur"]
