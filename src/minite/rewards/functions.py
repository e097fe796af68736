"""Finds a reward function by name, and checks what it returns."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from minite.rewards.answers import Answer, spellings
from minite.rewards.calling import Caller, Function
from minite.rewards.conventions import Convention, Logged, adapt, is_list
from minite.rewards.scores import Score
from minite.support.errors import InputError, suggest
from minite.support.user_code import describe, load

BUILT_IN = ("math", "exact", "none")
# Squares and weighted sums of such values stay finite.
MAX_REWARD = 1e30
_END_OF_TURN = re.compile(r"<\|\w+\|>\Z")


class Traits(NamedTuple):
    needs_records: bool
    is_per_answer: bool
    is_async: bool
    files: dict[str, str]


def exact(prompts: Sequence[str], completions: Sequence[str], labels: Sequence[Any]) -> list[float]:
    """1 for a completion that is the label, white space at either end aside."""
    texts = (_END_OF_TURN.sub("", completion).strip() for completion in completions)
    return [
        float(text in (str(label).strip(), *spellings(label)))
        for text, label in zip(texts, labels, strict=True)
    ]


class CheckedFunction:
    """Whatever the function does wrong becomes an InputError that names it.

    A call that raises is made again after each of `pauses`, in seconds.
    """

    def __init__(self, name: str, settings: Mapping[str, Any], pauses: Sequence[float] = ()):
        self._name = name
        self._tries = f", in the last of {len(pauses) + 1} tries" if pauses else ""
        if name in BUILT_IN:
            self._convention = Convention(_load_math() if name == "math" else _PLAIN[name])
            self.traits = Traits(False, is_per_answer=False, is_async=False, files={})
            return
        function, files = _load(name)
        caller = Caller(name, function, pauses)
        self._convention = convention = adapt(caller, settings)
        self.traits = Traits(
            convention.needs_records, convention.is_per_answer, caller.is_async, files
        )

    def __call__(self, answers: list[Answer]) -> list[Score]:
        logged = Logged(len(answers))
        try:
            result = self._convention.call(answers, logged)
            if isinstance(result, Mapping) and result and all(map(is_list, result.values())):
                rows = zip(*result.values(), strict=True)
                result = [dict(zip(result, row, strict=True)) for row in rows]
            values = list(result) if is_list(result) else None
        except InputError as error:
            raise InputError(f"the reward {self._name} {error}") from error
        except (Exception, SystemExit) as error:
            if isinstance(error, MemoryError) and self._name == "math":
                raise
            tries = "" if isinstance(error, MemoryError | SystemExit) else self._tries
            raise InputError(f"the reward {self._name} raised {describe(error)}{tries}") from error
        if values is None or len(values) != len(answers):
            got = f"{result!r:.60}" if values is None else f"{len(values)} values"
            raise InputError(
                f"the reward {self._name} returned {got} for {len(answers)} completions. "
                "It must return a list with one number for each."
            )
        return list(map(self._score, values, logged.by_answer(), answers))

    def _score(self, result: Any, parts: dict[str, Any], answer: Answer) -> Score:
        if (score := as_score(result, parts)) is None:
            raise InputError(
                f"the reward {self._name} returned {result!r:.60} for the completion "
                f"{answer.text!r:.60}. It must return finite numbers within ±{MAX_REWARD:g}, "
                "mappings with such a 'score', or None."
            )
        return score


def as_score(result: Any, parts: Mapping[str, Any]) -> Score | None:
    """What a user's code returned for one answer, or None if that is no reward."""
    value = result
    if isinstance(result, Mapping):
        value, parts = result.get("score", result.get("reward", result)), {**parts, **result}
    if value is not None and _number(value) is None:
        return None
    numbers = {str(key): _number(part) for key, part in parts.items()}
    return Score(_number(value), {k: v for k, v in numbers.items() if v is not None})


def _number(value: Any) -> float | None:
    try:
        is_number = not isinstance(value, str) and math.fabs(value) <= MAX_REWARD
    except (TypeError, ValueError, OverflowError, RuntimeError):  # Torch raises the last.
        return None
    return float(value) if is_number else None


def _exact(answers: list[Answer], logged: Logged) -> list[float]:
    return exact((), [a.text for a in answers], [a.example.full_label for a in answers])


def _none(answers: list[Answer], logged: Logged) -> list[float]:
    return [0.0] * len(answers)


_PLAIN = {"exact": _exact, "none": _none}


def _load_math() -> Callable[[list[Answer], Logged], list[bool]]:
    try:
        from minite.rewards.maths.comparison import is_correct
    except ImportError as error:
        raise InputError("the math reward needs math-verify: pip install math-verify") from error
    is_correct("\\frac{x}{2}", "0.5x")  # Builds the parser before any clock runs.
    return lambda answers, logged: [
        is_correct("<think>" * a.starts_in_thought + a.text, a.example.full_label) for a in answers
    ]


def _load(name: str) -> tuple[Function, dict[str, str]]:
    if ":" not in name:
        raise InputError(
            f"unknown reward '{name}'. {suggest(name, BUILT_IN)} Your own is file.py:function."
        )
    function, files = load(name, "reward")
    if not callable(function):
        raise InputError(f"the reward {name} is a dict, not a function")
    return function, files
