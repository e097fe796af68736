"""Reward functions: `f(prompts, completions, labels) -> list[float]`, on strings."""

import importlib
import importlib.util
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from minite.data.text import require_file
from minite.errors import InputError, suggest
from minite.rewards.math_checker import MathChecker

BUILT_IN = ("math", "exact")


def exact(prompts: Sequence[str], completions: Sequence[str], labels: Sequence[str]) -> list[float]:
    """1 for a completion that is the label, white space at either end aside."""
    return [float(c.strip() == label.strip()) for c, label in zip(completions, labels, strict=True)]


class Reward:
    """The reward called `name`, with its results checked. Close it when done.

    `name` is a built-in, `file.py:function` or `package.module:function`. `time_limit` is the
    seconds that `math` may spend on one answer.
    """

    def __init__(self, name: str, time_limit: float = 5.0) -> None:
        self._name = name
        self._checker = MathChecker(time_limit) if name == "math" else None
        self._function: Callable[..., Any] = self._checker or _load_function(name)

    @property
    def num_timeouts(self) -> int:
        """How many answers so far scored 0 because their check ran into a limit."""
        return self._checker.num_timeouts if self._checker else 0

    def __call__(
        self, prompts: Sequence[str], completions: Sequence[str], labels: Sequence[str]
    ) -> list[float]:
        try:
            result = self._function(list(prompts), list(completions), list(labels))
            is_list = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
            values = list(result) if is_list else None
        except (Exception, SystemExit) as error:
            raise InputError(f"the reward {self._name} raised {_describe(error)}") from error
        if values is None or len(values) != len(completions):
            got = f"{result!r:.60}" if values is None else f"{len(values)} values"
            raise InputError(
                f"the reward {self._name} returned {got} for {len(completions)} completions. "
                "It must return a list with one number for each."
            )
        return [self._number(value, text) for value, text in zip(values, completions, strict=True)]

    def close(self) -> None:
        if self._checker:
            self._checker.close()

    def _number(self, value: Any, completion: str) -> float:
        try:
            if not isinstance(value, str) and math.isfinite(value):
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise InputError(
            f"the reward {self._name} returned {value!r:.60} for the completion "
            f"{completion!r:.60}. It must return finite numbers."
        )


def _load_function(name: str) -> Callable[..., Any]:
    if name == "exact":
        return exact
    source, colon, attribute = name.rpartition(":")
    if not colon:
        raise InputError(
            f"unknown reward '{name}'. {suggest(name, BUILT_IN)} For your own, use file.py:function."
        )
    file = require_file(source, "reward file") if source.endswith(".py") else None
    try:
        module = _import_file(file) if file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing the reward {source} raised {_describe(error)}") from error
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if attribute not in functions:
        raise InputError(f"{source} has no function '{attribute}'. {suggest(attribute, functions)}")
    return functions[attribute]


def _import_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"minite_reward_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    folder = str(file.resolve().parent)
    if folder not in sys.path:  # So that the file can import its neighbours.
        sys.path.append(folder)
    spec.loader.exec_module(module)
    return module


def _describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = frame.filename == __file__ or frame.filename.startswith("<frozen")
    place = "" if ours else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
