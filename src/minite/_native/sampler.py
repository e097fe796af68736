"""The scheduler, the KV cache and the decode loop: csrc/sampler/bindings.cpp."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from minite._native import classes
from minite._native.model import PackedStore

Ending = Literal["unfinished", "stop", "length", "not finite"]
_ENDINGS: tuple[Ending, ...] = ("unfinished", "stop", "length", "not finite")


class Answer(NamedTuple):
    ending: Ending
    tokens: Tensor
    log_probs: Tensor
    entropy: Tensor
    routes: Tensor | None = None


class SamplerStats(NamedTuple):
    """What an `Engine` has taken so far, or the latest call to a `Sampler`."""

    steps: int
    prefill_tokens: int
    preemptions: int
    cache_tokens: int
    cache_bytes: int


class Load(NamedTuple):
    running: int
    waiting: int
    held_tokens: int
    """The room in the cache that running requests hold."""


class SamplerCore:
    """`add` and `take` at any time, `reserve` after adding, and `step` until all have ended."""

    def __init__(
        self,
        store: PackedStore,
        *,
        cache_tokens: int | None,
        max_batch: int,
        prefill_tokens: int,
        burst_steps: int,
        cuda_graphs: bool,
        is_open: bool,
    ) -> None:
        self.store, self.burst_steps = store, burst_steps
        self._core = classes.Sampler.create(
            store._core, cache_tokens, max_batch, prefill_tokens, burst_steps, cuda_graphs, is_open
        )

    def add(
        self,
        prompts: list[list[int]],
        *,
        n: int,
        max_new_tokens: list[int],
        temperature: float,
        top_p: float,
        top_k: int,
        seed: int,
        request_ids: list[int],
        first_sample: int,
        stop_tokens: Sequence[int],
        stop_sequences: list[list[int]],
        keep_routes: bool,
        free_bytes: int,
    ) -> list[int]:
        """Returns a handle for each answer."""
        draws = temperature, top_p, top_k, seed, request_ids, first_sample
        stops = stop_tokens, stop_sequences
        return self._core.add(prompts, n, max_new_tokens, *draws, *stops, keep_routes, free_bytes)

    def reserve(self, free_bytes: int) -> None:
        self._core.reserve(free_bytes)

    def step(self) -> list[int]:
        """Runs one burst of steps, and returns the handles of the answers that it ended."""
        return self._core.step()

    def peek(self, handle: int, first: int) -> Answer:
        ending, tensors = self._core.peek(handle, first)
        return Answer(_ENDINGS[ending], *tensors)

    def take(self, handle: int) -> Answer:
        ending, tensors = self._core.take(handle)
        return Answer(_ENDINGS[ending], *tensors)

    def skip_prefill(self) -> None:
        """For timing: until `clear`, prompts get stand-in keys and values."""
        self._core.skip_prefill()

    def clear(self) -> None:
        self._core.clear()

    def release(self) -> None:
        self._core.release()

    def stats(self) -> SamplerStats:
        return SamplerStats(*self._core.stats())

    def load(self) -> Load:
        return Load(*self._core.load())
