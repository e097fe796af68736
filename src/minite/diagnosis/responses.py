"""Checked responses from other frameworks' rollouts, whatever they call their fields."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minite.diagnosis.dumps import read_dump
from minite.support.errors import InputError
from minite.support.text import fold

# Ours first, then slime's, verl's and TRL's.
LEARNER = ("learner_log_probs", "old_log_probs", "old_log_prob", "old_per_token_logps", "log_probs")
SAMPLER = ("sampler_log_probs", "rollout_log_probs", "sampling_per_token_logps")
ADVANTAGE = ("advantage", "advantages")
MASK = ("mask", "loss_mask", "loss_masks", "response_mask", "completion_mask")
PROMPT = ("prompt_ids", "prompt_token_ids", "prompt_tokens", "prompts")
RESPONSE = ("response_ids", "completion_ids", "output_ids", "token_ids", "responses", "tokens")

# A sampler may round a certain token's log-prob to just above zero.
_MAX_LOG_PROB = 1e-5


@dataclass(frozen=True)
class Response:
    """Arrays have one value for each response token, and anything where `mask` is false."""

    where: str
    sampler_log_probs: np.ndarray
    mask: np.ndarray
    advantage: float | None
    learner_log_probs: np.ndarray | None = None
    prompt: Sequence[int] = ()
    tokens: Sequence[int] = ()


def read_log_probs(
    path: str | Path, learner_key: str | None = None, sampler_key: str | None = None
) -> Iterator[Response]:
    """Responses that have log-probs from both sides."""
    learner, sampler = _names(learner_key, LEARNER), _names(sampler_key, SAMPLER)
    for record in _records(path, (*learner, *sampler), sampler):
        yield record.response(learner_log_probs=record.log_probs(learner))


def read_tokens(path: str | Path, sampler_key: str | None = None) -> Iterator[Response]:
    """Responses that have token ids and the sampler's log-probs. Padding at the end is cut off."""
    sampler = _names(sampler_key, (*SAMPLER, "log_probs", "logprobs"))
    for record in _records(path, (*PROMPT, *RESPONSE, "prompt_mask", *sampler), sampler):
        prompt, tokens = record.token_ids()
        yield record.response(prompt=prompt, tokens=tokens)


def _names(given: str | None, known: Sequence[str]) -> Sequence[str]:
    return (fold(given),) if given else known


def _records(
    path: str | Path, fields: Sequence[str], sampler: Sequence[str]
) -> Iterator["_Record"]:
    where = None
    for where, values in read_dump(path, {*fields, *ADVANTAGE, *MASK}):
        yield _Record(f"{path}, {where}", values, sampler)
    if where is None:
        raise InputError(f"{path} has no records")


class _Record:
    def __init__(self, where: str, values: dict[str, Any], sampler: Sequence[str]) -> None:
        self._where = where
        self._values = values
        self._sampler_name = self._require(sampler)
        self._sampled = self._vector(self._sampler_name)
        mask = self._find(MASK)
        self._mask = self._per_token(mask) != 0 if mask else np.ones(len(self._sampled), bool)
        self._check_log_probs(self._sampler_name, self._sampled)

    def response(self, **fields: Any) -> Response:
        end = len(fields["tokens"]) if "tokens" in fields else None
        return Response(
            self._where, self._sampled[:end], self._mask[:end], self._advantage(), **fields
        )

    def log_probs(self, names: Sequence[str]) -> np.ndarray:
        name = self._require(names)
        values = self._per_token(name)
        self._check_log_probs(name, values)
        return values

    def token_ids(self) -> tuple[list[int], list[int]]:
        name, prompt_name = self._require(RESPONSE), self._find(PROMPT)
        if prompt_name:
            prompt, tokens = (
                self._vector(prompt_name, np.float64),
                self._per_token(name, np.float64),
            )
            if self._find(["prompt_mask"]):
                prompt = prompt[self._like("prompt_mask", prompt_name, len(prompt)) != 0]
        else:  # slime keeps the prompt and the response in one list.
            whole = self._vector(name, np.float64)
            prompt, tokens = np.split(whole, [max(len(whole) - len(self._sampled), 0)])
        if not len(prompt):
            raise self._error(
                f"the prompt is missing or empty. Give it as one of: {', '.join(PROMPT)}"
            )
        tokens = tokens[: len(np.trim_zeros(self._mask, "b"))]
        for field, ids in ((prompt_name or name, prompt), (name, tokens)):
            if len(wrong := ids[~((ids == np.floor(ids)) & (ids >= 0) & (ids < 2**31))]):
                raise self._error(f"'{field}' holds {wrong[0]:g}, which is not a token id")
        return prompt.astype(int).tolist(), tokens.astype(int).tolist()

    def _advantage(self) -> float | None:
        name = self._find(ADVANTAGE)
        if name is None:
            return None
        values = self._numbers(name, np.float64)
        if values.size != 1:
            values = self._per_token(name)[self._mask]
        advantage = float(values.sum(dtype=np.float64)) / max(values.size, 1)
        if not math.isfinite(advantage):
            raise self._error(f"'{name}' is {advantage}")
        return advantage

    def _find(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if self._values.get(name) is not None), None)

    def _require(self, names: Sequence[str]) -> str:
        if name := self._find(names):
            return name
        held = ", ".join(self._values) or "none"
        raise self._error(
            f"{' or '.join(map(repr, names))} is missing or empty. Its fields: {held}"
        )

    def _numbers(self, name: str, dtype: type) -> np.ndarray:
        value = self._values[name]
        with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
            return np.asarray(json.loads(value) if isinstance(value, str) else value, dtype)
        raise self._error(f"'{name}' must hold numbers, got {value!r:.60}")

    def _vector(self, name: str, dtype: type = np.float32) -> np.ndarray:
        values = self._numbers(name, dtype)
        if values.ndim != 1:
            raise self._error(f"'{name}' must have one value a token, got shape {values.shape}")
        return values

    def _per_token(self, name: str, dtype: type = np.float32) -> np.ndarray:
        return self._like(name, self._sampler_name, len(self._sampled), dtype)

    def _like(self, name: str, other: str, size: int, dtype: type = np.float32) -> np.ndarray:
        values = self._vector(name, dtype)
        if len(values) != size:
            raise self._error(f"'{name}' has {len(values)} values, but '{other}' has {size}")
        return values

    def _check_log_probs(self, name: str, values: np.ndarray) -> None:
        wrong = self._mask & ~((values <= _MAX_LOG_PROB) & (values > -np.inf))
        if wrong.any():
            token = int(wrong.argmax())
            raise self._error(
                f"'{name}' is {values[token]:g} at token {token + 1}. A log-prob must be finite "
                "and at most 0, unless a mask hides it."
            )

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._where}: {problem}")
