"""Sampling a closed batch of prompts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from minite._native.sampler import SamplerStats
from minite.engine.engine import Completion, Engine, _integer
from minite.support.errors import InputError

if TYPE_CHECKING:
    from minite.model import Model


class _ClosedEngine(Engine):
    """Knows all its requests at the start, so it takes just the memory that they need."""

    _is_open = False


class Sampler:
    """Generates answers with a paged KV cache and continuous batching.

    Under a zero-gap recipe, no option here changes a token or a log-prob.

    Args:
        cache_tokens: size of the KV cache. By default, what a call needs, within free memory.
        max_batch: the most answers that are decoded at once.
        prefill_tokens: the most prompt tokens in one forward pass; a longer prompt runs in pieces.
        burst_steps: the most decode steps between two visits to the scheduler.
        cuda_graphs: whether to replay decode steps as CUDA graphs.
    """

    def __init__(
        self,
        model: Model,
        *,
        cache_tokens: int | None = None,
        max_batch: int = 512,
        prefill_tokens: int = 8192,
        burst_steps: int | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        self.model = model
        self._lock = threading.Lock()
        self._engine = _ClosedEngine(
            model,
            cache_tokens=cache_tokens,
            max_batch=max_batch,
            prefill_tokens=prefill_tokens,
            burst_steps=burst_steps,
            cuda_graphs=cuda_graphs,
        )

    def generate(
        self,
        prompts: Iterable[Iterable[int]],
        n: int = 1,
        max_new_tokens: int | Sequence[int] = 64,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
        *,
        request_ids: Iterable[int] | None = None,
        stop_tokens: Iterable[int] = (),
        ignore_eos: bool = False,
        keep_routes: bool = False,
        stop_sequences: Iterable[Iterable[int]] = (),
        on_step: Callable[[list[tuple[int, Completion]]], object] | None = None,
    ) -> list[Completion]:
        """Returns `n` answers for each prompt, in order. Stale weights are synced first.

        Args:
            prompts: lists of token ids.
            max_new_tokens: one limit, or one for each answer. The model's positions cap it.
            temperature: 0 takes the likeliest token, and reports its log-prob at temperature 1.
            top_p: applied after `top_k`, where 0 keeps all tokens.
            request_ids: one for each prompt; by default its place in the list. An answer's random
                draws depend on `seed`, this id and the answer's place in its group alone.
            stop_tokens: end an answer, as the model's own do unless `ignore_eos` is set.
            keep_routes: record which experts each token went to.
            stop_sequences: lists of token ids, each of which ends an answer that ends in it.
            on_step: called after each burst of decode steps, with the answers that have just ended
                and their places in the result. It must not use this sampler.
        """
        prompts, n = list(prompts), _integer("n", n)
        places = range(len(prompts) * n)
        if not isinstance(max_new_tokens, Iterable):
            max_new_tokens = [max_new_tokens] * len(places)
        done: dict[int, Completion] = {}
        with self._lock:
            self._engine.clear()
            self._engine._add_groups(
                places,
                prompts,
                n=n,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                top_p=top_p,
                top_k=top_k,
                seed=seed,
                request_ids=range(len(prompts)) if request_ids is None else request_ids,
                stop_tokens=stop_tokens,
                stop_sequences=stop_sequences,
                ignore_eos=ignore_eos,
                keep_routes=keep_routes,
            )
            while self._engine.busy:
                ended = self._engine.step()
                done.update(ended)
                if on_step:
                    on_step(ended)
        return [done[place] for place in places]

    def stage_decode(self, batch: int, context: int, steps: int) -> Callable[[], None]:
        """For timing: a function that runs `steps` decode steps of `batch` long sequences, once.

        Nothing is prefilled. Each sequence has `context` tokens in pages of its own, filled with
        stand-in keys and values, and has run one burst to warm up.
        """
        engine, config = self._engine, self.model.config
        total = engine._core.burst_steps + steps
        if context + total > config.max_positions:
            raise InputError(
                f"a context of {context} tokens and {total} decode steps do not fit the model's "
                f"{config.max_positions} positions"
            )
        engine.clear()
        ids = range(batch)
        prompts = [[i % config.vocab_size] * context for i in ids]
        limits = [total] * batch
        engine._add_groups(ids, prompts, max_new_tokens=limits, request_ids=ids, ignore_eos=True)
        engine._reserve()
        engine._core.skip_prefill()
        engine.step()

        def run() -> None:
            # The answers stay where they are: fetching them is no part of a decode step.
            while any(engine.load):
                engine._core.step()
            if engine.stats.steps != total:
                raise InputError(
                    f"{batch} sequences of {context} tokens do not fit one batch with a cache of "
                    f"{engine.stats.cache_tokens} tokens"
                )

        return run

    def sync(self) -> None:
        """Repacks the weights, as `minite.sync(model)` does."""
        self.model.sync()

    def release(self) -> None:
        """Frees the KV cache until the next call, to make room for an update."""
        with self._lock:
            self._engine.release()

    @property
    def stats(self) -> SamplerStats:
        return self._engine.stats
