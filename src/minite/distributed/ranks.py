"""The processes of one run, and what they say to each other outside FSDP2."""

import io
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        # Torch's own way would send all the memory that a view looks into, once for each view.
        return (torch.from_numpy, (item.numpy(),)) if isinstance(item, Tensor) else NotImplemented


class Ranks:
    """With `joined`, those of torch's default process group; without, this process alone.

    All ranks must make the same calls in the same order.
    """

    def __init__(self, device: torch.device, joined: bool = False) -> None:
        self.device = device
        self.joined = joined
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self.traffic: Counter[str] = Counter()
        """Bytes by purpose. A collective counts as the size of the whole that it assembles."""
        self._idle_seconds = 0.0
        self._depth = 0
        self._has_moved = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's run of `items`. The runs of all ranks, in order, make up the whole."""
        return items[
            len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size
        ]

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work that may wait for other ranks, on the host or in the GPU's queue.

        Entering or leaving such a block, also inside another, is all that counts as progress there.
        """
        self._depth, self._has_moved = self._depth + 1, True
        try:
            yield
        finally:
            self._depth, self._has_moved = self._depth - 1, True

    def take_progress(self) -> bool:
        """Whether this rank is at work of its own, or has moved on since the last call."""
        has_moved, self._has_moved = self._has_moved, False
        return has_moved or not self._depth

    def wait(self) -> None:
        """Returns once all ranks are here. The wait counts as idle time."""
        if self.size == 1:
            return
        with self.together():
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            start = time.perf_counter()
            dist.all_reduce(torch.zeros(1))
        self._idle_seconds += time.perf_counter() - start

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, by rank. Its tensors must be on the CPU."""
        if self.size == 1:
            return [item]
        self.wait()
        payload = io.BytesIO()
        _Pickler(payload).dump(item)
        payloads: list[Any] = [None] * self.size
        with self.together():
            dist.all_gather_object(payloads, payload.getvalue())
        self.traffic["objects"] += sum(map(len, payloads))
        return [pickle.loads(each) for each in payloads]

    def join(self, items: Sequence[Item]) -> list[Item]:
        """The items of all ranks, one rank's after another's."""
        return [item for run in self.gather(items) for item in run]

    def sum(self, numbers: Tensor) -> Tensor:
        """Added in the order of the ranks, so that all get the same bits and decide alike."""
        if self.size == 1:
            return numbers
        parts = self.gather(numbers.tolist())
        return torch.tensor(parts, dtype=numbers.dtype).sum(0).to(numbers.device)

    def on_leader(self, action: Callable[[], object]) -> None:
        """Runs `action` on rank 0 alone, while the others wait for it."""
        if self.leads:
            action()
        self.wait()

    def take_metrics(self) -> dict[str, float]:
        """Each rank's idle seconds and the bytes moved, since the last call."""
        if not self.joined:
            return {}
        idle = self.gather(self._idle_seconds)
        metrics = {f"time_idle_rank{rank}": seconds for rank, seconds in enumerate(idle)}
        metrics |= {f"bytes_{purpose}": count for purpose, count in sorted(self.traffic.items())}
        metrics["bytes_step"] = self.traffic.total()
        self._idle_seconds = 0.0
        self.traffic.clear()
        return metrics
