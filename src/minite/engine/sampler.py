"""Sampling from a model's packed weights."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch

from minite._native.sampler import SamplerCore, SamplerStats
from minite.engine import timing
from minite.engine.memory import free_memory
from minite.support.errors import InputError

if TYPE_CHECKING:
    from minite.model import Model

# Long enough to hide the host's round trip, short enough that ended answers soon leave the batch.
_GPU_BURST_STEPS = 16


@dataclass(frozen=True)
class Completion:
    """One sampled answer. A stop token, if it ended the answer, is its last token."""

    tokens: list[int]
    log_probs: torch.Tensor
    """Float32, on the CPU; taken after temperature and before top-k or top-p."""
    entropy: torch.Tensor
    """Of the distribution behind each log-prob, in nats."""
    finish_reason: Literal["stop", "length"]
    routes: torch.Tensor | None = None
    """With `keep_routes`, the experts that `Model.log_probs(routes=)` replays."""


class Sampler:
    """Generates answers with a paged KV cache and continuous batching.

    Under a zero-gap recipe, no option here changes a token or a log-prob.

    Args:
        cache_tokens: size of the KV cache. By default, what a call needs, within free memory.
        max_batch: the most answers that are decoded at once.
        prefill_tokens: the most prompt tokens in one forward pass; a longer prompt runs alone.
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
        self._cache_tokens = (
            None if cache_tokens is None else _integer("cache_tokens", cache_tokens)
        )
        self._max_batch = _integer("max_batch", max_batch)
        self._prefill_tokens = _integer("prefill_tokens", prefill_tokens)
        self._burst_steps = None if burst_steps is None else _integer("burst_steps", burst_steps)
        self._cuda_graphs = bool(cuda_graphs)
        self._lock = threading.Lock()
        self._core = self._new_core()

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
        """
        token_ids = [_integers(f"prompt {i}", prompt) for i, prompt in enumerate(prompts)]
        n = _integer("n", n)
        if not isinstance(max_new_tokens, Iterable):
            max_new_tokens = [max_new_tokens] * (len(token_ids) * n)
        if request_ids is None:
            request_ids = range(len(token_ids))
        stops = _integers("stop_tokens", stop_tokens)
        if not ignore_eos:
            config = self.model.config
            stops += [token for token in config.stop_tokens if 0 <= token < config.vocab_size]

        with self._lock:
            core = self._current_core()
            core.start(
                token_ids,
                n=n,
                max_new_tokens=_integers("max_new_tokens", max_new_tokens),
                temperature=float(temperature),
                top_p=float(top_p),
                top_k=_integer("top_k", top_k),
                seed=_integer("seed", seed),
                request_ids=_integers("request_ids", request_ids),
                stop_tokens=stops,
                free_bytes=free_memory(self.model.device),
                keep_routes=keep_routes,
            )
            # The loop is in Python so that Ctrl-C can end it.
            while core.advance():
                pass
            answers = core.finish()
        done = []
        for answer in answers:
            tokens = answer.tokens.tolist()
            reason: Literal["stop", "length"] = "stop" if tokens[-1] in stops else "length"
            done.append(Completion(tokens, answer.log_probs, answer.entropy, reason, answer.routes))
        return done

    def stage_decode(self, batch: int, context: int, steps: int) -> Callable[[], None]:
        """For timing: see `minite.engine.timing.stage_decode`."""
        return timing.stage_decode(self._current_core(), self.model, batch, context, steps)

    def sync(self) -> None:
        """Repacks the weights, as `minite.sync(model)` does."""
        self.model.sync()

    def release(self) -> None:
        """Frees the KV cache until the next call, to make room for an update."""
        with self._lock:
            self._core.release()

    @property
    def stats(self) -> SamplerStats:
        return self._core.stats()

    def _current_core(self) -> SamplerCore:
        """Syncs stale weights, and follows the model if it has moved to another device."""
        if self.model.packed() is not self._core.store:
            self._core = self._new_core()
        return self._core

    def _new_core(self) -> SamplerCore:
        # On the CPU a round trip costs nothing, and an ended row would cost a full row's work.
        default_burst = _GPU_BURST_STEPS if self.model.device.type == "cuda" else 1
        return SamplerCore(
            self.model.packed(),
            cache_tokens=self._cache_tokens,
            max_batch=self._max_batch,
            prefill_tokens=self._prefill_tokens,
            burst_steps=default_burst if self._burst_steps is None else self._burst_steps,
            cuda_graphs=self._cuda_graphs,
        )


def _integer(name: str, value: Any) -> int:
    return _integers(name, [value])[0]


def _integers(name: str, values: Any) -> list[int]:
    if isinstance(values, torch.Tensor):
        values = values.tolist()
    try:
        integers = list(map(operator.index, values))
    except TypeError:
        raise InputError(f"Sampler: {name} takes integers, got {values!r:.80}") from None
    if integers and (min(integers) < -(2**63) or max(integers) >= 2**63):
        raise InputError(f"Sampler: {name} takes signed 64-bit integers, got {values!r:.80}")
    return integers
