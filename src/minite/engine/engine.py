"""The engine: requests join, end and abort at any time."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch

from minite._native.sampler import Answer, Load, SamplerCore, SamplerStats
from minite.engine.memory import free_memory
from minite.support.errors import InputError

if TYPE_CHECKING:
    from minite.model import Model

# Long enough to hide the host's round trip, short enough that ended answers soon leave the batch.
_GPU_BURST_STEPS = 16


@dataclass(frozen=True)
class Completion:
    """One sampled answer. A stop token or sequence, if one ended the answer, is its end."""

    tokens: list[int]
    log_probs: torch.Tensor
    """Float32, on the CPU; taken after temperature and before top-k or top-p."""
    entropy: torch.Tensor
    """Of the distribution behind each log-prob, in nats."""
    finish_reason: Literal["stop", "length", "abort"]
    routes: torch.Tensor | None = None
    """With `keep_routes`, the experts that `Model.log_probs(routes=)` replays."""


class RequestFailed(InputError):
    """One request could not go on, and is gone. The others are unharmed."""

    def __init__(self, message: str, request_id: Any = None) -> None:
        super().__init__(message)
        self.request_id = request_id


class Engine:
    """Generates answers with a paged KV cache, continuous batching and reuse of cached prefixes.

    Under a zero-gap recipe, nothing but a request's own arguments changes a token or a log-prob.
    It takes the options of `Sampler`, and one thread at a time may use it.
    """

    _is_open = True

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
        self._core = self._new_core()
        self._handles: dict[Any, int] = {}  # by request id
        self._names: dict[int, Any] = {}  # the reverse
        self._ended: list[tuple[Any, Completion]] = []
        self._failures: deque[RequestFailed] = deque()
        self._free_bytes = 0
        self._reserved = False

    def add(
        self,
        prompt: Iterable[int],
        request_id: int | None = None,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
        *,
        stop_tokens: Iterable[int] = (),
        stop_sequences: Iterable[Iterable[int]] = (),
        ignore_eos: bool = False,
        keep_routes: bool = False,
        draws_as: tuple[int, int] | None = None,
    ) -> int:
        """Queues a request, and returns its id. The arguments are those of `Sampler.generate`.

        Args:
            request_id: no unfinished request may have it. By default, the lowest such number.
            draws_as: the request id and the place in a group whose random draws to take, in place
                of `(request_id, 0)`.
        """
        if request_id is None:
            request_id = next(i for i in range(len(self._handles) + 1) if i not in self._handles)
        request_id = _integer("request_id", request_id)
        if request_id in self._handles:
            raise InputError(f"request {request_id} has not ended: abort it, or use another id")
        draw_id, place = _integers("draws_as", draws_as or (request_id, 0))
        self._add_groups(
            [request_id],
            [prompt],
            max_new_tokens=[max_new_tokens],
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            request_ids=[draw_id],
            first_sample=place,
            stop_tokens=stop_tokens,
            stop_sequences=stop_sequences,
            ignore_eos=ignore_eos,
            keep_routes=keep_routes,
        )
        return request_id

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do or to return."""
        return bool(self._handles or self._ended or self._failures)

    def step(self) -> list[tuple[int, Completion]]:
        """Runs one burst of decode steps, and returns the requests that have just ended.

        Raises:
            RequestFailed: for one request whose log-prob is not finite. `step` may be called again.
                Any other error that arises while computing drops all requests.
        """
        if self._handles and not (self._ended or self._failures):
            self._run_burst()
        if self._failures:
            raise self._failures.popleft()
        ended, self._ended = self._ended, []
        return ended

    def peek(self, request_id: int, start: int = 0) -> tuple[list[int], list[float]]:
        """The tokens and log-probs that an unfinished request has so far, from token `start` on."""
        if request_id not in self._handles:
            raise InputError(f"request {request_id} has ended, or was never added")
        answer = self._core.peek(self._handles[request_id], start)
        return answer.tokens.tolist(), answer.log_probs.tolist()

    def abort(self, request_id: int) -> Completion | None:
        """Ends a request and returns what it has so far, or None if it is not unfinished."""
        if request_id not in self._handles:
            return None
        return _completion(self._take(self._handles[request_id]))

    def sync(self) -> None:
        """Repacks the weights. Cached prefixes are dropped, and unfinished requests start again."""
        self.model.sync()

    def release(self) -> None:
        """Frees the KV cache until the next step, to make room for an update."""
        self._core.release()
        self._free_bytes, self._reserved = free_memory(self.model.device), False

    def clear(self) -> None:
        """Drops all requests and cached prefixes, and sets the counts in `stats` to zero."""
        self._core.clear()
        for held in (self._handles, self._names, self._ended, self._failures):
            held.clear()

    @property
    def stats(self) -> SamplerStats:
        return self._core.stats()

    @property
    def load(self) -> Load:
        return self._core.load()

    def _add_groups(
        self,
        names: Sequence[Hashable],
        prompts: Sequence[Iterable[int]],
        *,
        max_new_tokens: Iterable[int],
        request_ids: Iterable[int],
        n: int = 1,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
        first_sample: int = 0,
        stop_tokens: Iterable[int] = (),
        stop_sequences: Iterable[Iterable[int]] = (),
        ignore_eos: bool = False,
        keep_routes: bool = False,
    ) -> None:
        """Queues `n` answers for each prompt, which `step` returns under `names`."""
        stops = _integers("stop_tokens", stop_tokens)
        if not ignore_eos:
            config = self.model.config
            stops += [token for token in config.stop_tokens if 0 <= token < config.vocab_size]
        if not self._handles:
            self._look_around()
        handles = self._core.add(
            [_integers(f"prompt {i}", prompt) for i, prompt in enumerate(prompts)],
            n=n,
            max_new_tokens=_integers("max_new_tokens", max_new_tokens),
            temperature=float(temperature),
            top_p=float(top_p),
            top_k=_integer("top_k", top_k),
            seed=_integer("seed", seed),
            request_ids=_integers("request_ids", request_ids),
            first_sample=first_sample,
            stop_tokens=stops,
            stop_sequences=[_integers("each of stop_sequences", one) for one in stop_sequences],
            keep_routes=bool(keep_routes),
            free_bytes=self._free_bytes,
        )
        self._handles.update(zip(names, handles, strict=True))
        self._names.update(zip(handles, names, strict=True))
        self._reserved = False

    def _look_around(self) -> None:
        """Syncs stale weights, follows the model to another device, and notes the free memory."""
        if self.model.packed() is not self._core.store:
            if self._handles:
                raise InputError("the model was moved or released while requests were unfinished")
            self._core = self._new_core()
        elif not self._is_open and not self._handles:
            self._core.clear()  # a closed engine takes up new weights here, and nowhere else
        self._free_bytes = free_memory(self.model.device)

    def _reserve(self) -> None:
        if self._is_open:
            self._look_around()
        self._core.reserve(self._free_bytes)
        self._free_bytes, self._reserved = free_memory(self.model.device), True

    def _run_burst(self) -> None:
        try:
            if not self._reserved:
                self._reserve()
            handles = self._core.step()
        except Exception:
            self.clear()
            raise
        for handle in handles:
            name, answer = self._names[handle], self._take(handle)
            if answer.ending != "not finite":
                self._ended.append((name, _completion(answer)))
                continue
            message = (
                f"token {len(answer.tokens) - 1} of answer {name} has log-prob "
                f"{answer.log_probs[-1]}; the weights are not finite, "
                "or the temperature is too small"
            )
            self._failures.append(RequestFailed(message, name))

    def _take(self, handle: int) -> Answer:
        del self._handles[self._names.pop(handle)]
        return self._core.take(handle)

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
            is_open=self._is_open,
        )


def _completion(answer: Answer) -> Completion:
    reason = answer.ending if answer.ending in ("stop", "length") else "abort"
    tokens = answer.tokens.tolist()
    return Completion(tokens, answer.log_probs, answer.entropy, reason, answer.routes)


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
