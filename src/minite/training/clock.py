"""Wall-clock time by phase."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def timed(metrics: dict[str, float], phase: str, device: torch.device) -> Iterator[None]:
    """Adds the block's seconds, its GPU work included, to `time_<phase>`."""
    start = time.perf_counter()
    with torch.profiler.record_function(phase):
        yield
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    key = f"time_{phase}"
    metrics[key] = metrics.get(key, 0.0) + time.perf_counter() - start
