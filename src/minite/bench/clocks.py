"""A clock for single kernels, and the device's memory bandwidth."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch

from minite.support.clock import seconds_for
from minite.support.race import Side, Trial

Call = Callable[[], object]

# A busy GPU meets its power limit. A shorter trial would inherit the clocks of the one before.
_LEAST_TRIAL_SECONDS = {"cuda": 0.25, "cpu": 0.03}
_CPU_CACHE_BYTES = 64 << 20
_MOST_COPIES = 64


def copies_past_cache(num_bytes: int, device: torch.device) -> int:
    """How many copies of some data to rotate through so that each has left the cache in time."""
    on_gpu = device.type == "cuda"
    size = torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else _CPU_CACHE_BYTES
    return min(_MOST_COPIES, math.ceil(4 * size / num_bytes))


def kernel_side(
    calls: Sequence[Call],
    device: torch.device,
    details: Callable[[float], dict[str, float]] = lambda _: {},
) -> Side:
    """Gives the mean time of `calls`. On a GPU they run as one graph, free of launch costs."""

    def launch() -> None:
        for call in calls:
            call()

    run = _as_graph(launch, device) if device.type == "cuda" else launch
    run()
    rounds = math.ceil(_LEAST_TRIAL_SECONDS[device.type] / seconds_for(run, device))

    def repeat() -> None:
        for _ in range(rounds):
            run()

    def side() -> Trial:
        # A graph holds bare addresses. Naming `calls` here keeps their tensors alive.
        mean = seconds_for(repeat, device) / (rounds * len(calls))
        return Trial(mean, details(mean))

    return side


@cache
def memory_bandwidth(device: torch.device) -> float:
    """Bytes a second: the better of summing and of copying a large tensor."""
    source = torch.ones(1 << (29 if device.type == "cuda" else 26), device=device)
    target = torch.empty_like(source)
    read = kernel_side([source.sum], device)
    copy = kernel_side([lambda: target.copy_(source)], device)
    return source.nbytes * max(max(1 / read().seconds, 2 / copy().seconds) for _ in range(3))


def _as_graph(launch: Callable[[], None], device: torch.device) -> Callable[[], None]:
    # An eager run on the capture stream makes the workspaces that a capture cannot.
    stream = _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        launch()
    return graph.replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
