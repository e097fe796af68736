"""Wall-clock time by phase."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def timed(metrics: dict[str, float], phase: str, device: torch.device) -> Iterator[None]:
    """Stores the block's seconds, its GPU work included, as `time_<phase>`."""
    start = time.perf_counter()
    with torch.profiler.record_function(phase):
        yield
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    metrics[f"time_{phase}"] = time.perf_counter() - start
