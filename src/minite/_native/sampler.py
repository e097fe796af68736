"""The scheduler, the KV cache and the decode loop: csrc/sampler/bindings.cpp."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from minite._native import classes
from minite._native.model import PackedStore


class Answer(NamedTuple):
    tokens: Tensor
    log_probs: Tensor
    entropy: Tensor
    routes: Tensor | None = None


class SamplerStats(NamedTuple):
    """What the latest call took."""

    steps: int
    prefill_tokens: int
    preemptions: int
    cache_tokens: int
    cache_bytes: int


class SamplerCore:
    """Runs one job at a time: `start`, `advance` until it is false, and `finish`."""

    def __init__(
        self,
        store: PackedStore,
        *,
        cache_tokens: int | None,
        max_batch: int,
        prefill_tokens: int,
        burst_steps: int,
        cuda_graphs: bool,
    ) -> None:
        self.store, self.burst_steps = store, burst_steps
        self._keeps_routes = False
        self._core = classes.Sampler.create(
            store._core, cache_tokens, max_batch, prefill_tokens, burst_steps, cuda_graphs
        )

    def start(
        self,
        prompts: list[list[int]],
        *,
        max_new_tokens: list[int],
        request_ids: list[int],
        free_bytes: int,
        n: int = 1,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
        stop_tokens: Sequence[int] = (),
        keep_routes: bool = False,
    ) -> None:
        draws = temperature, top_p, top_k, seed, request_ids
        self._core.start(prompts, n, max_new_tokens, *draws, stop_tokens, free_bytes)
        self._keeps_routes = keep_routes
        if keep_routes:
            self._core.keep_routes()

    def skip_prefill(self) -> None:
        """For timing: the job's prompts get stand-in keys and values."""
        self._core.skip_prefill()

    def advance(self) -> bool:
        """Runs one burst of steps, and says whether to go on."""
        return self._core.advance()

    def finish(self) -> list[Answer]:
        flat, width = self._core.finish(), 4 if self._keeps_routes else 3
        return [Answer(*flat[first : first + width]) for first in range(0, len(flat), width)]

    def release(self) -> None:
        self._core.release()

    def stats(self) -> SamplerStats:
        return SamplerStats(*self._core.stats())
