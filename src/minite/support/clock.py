"""Wall-clock time of calls and phases."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def timed(metrics: dict[str, float], phase: str, device: torch.device) -> Iterator[None]:
    """Adds the block's seconds, its GPU work included, to `time_<phase>`."""
    start = time.perf_counter()
    with torch.profiler.record_function(phase):
        yield
        _wait(device)
    key = f"time_{phase}"
    metrics[key] = metrics.get(key, 0.0) + time.perf_counter() - start


def seconds_for(call: Callable[[], object], device: torch.device) -> float:
    """Wall-clock time, the call's GPU work included."""
    _wait(device)
    start = time.perf_counter()
    call()
    _wait(device)
    return time.perf_counter() - start


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
