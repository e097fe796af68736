"""Finds a reward function by name, and checks what it returns."""

import importlib
import importlib.util
import math
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from minite.rewards.answers import Answer
from minite.rewards.conventions import Function, adapt, is_list
from minite.support.errors import InputError, suggest
from minite.support.text import require_file

BUILT_IN = ("math", "exact")


def exact(prompts: Sequence[str], completions: Sequence[str], labels: Sequence[str]) -> list[float]:
    """1 for a completion that is the label, white space at either end aside."""
    return [float(c.strip() == label.strip()) for c, label in zip(completions, labels, strict=True)]


class CheckedFunction:
    """Whatever the function does wrong becomes an InputError that names it."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self._name = name
        self._score, self.needs_records = adapt(_load(name), settings)

    def __call__(self, answers: list[Answer]) -> list[float]:
        try:
            result = self._score(answers)
            values = list(result) if is_list(result) else None
        except MemoryError:
            raise
        except InputError as error:
            raise InputError(f"the reward {self._name} {error}") from error
        except (Exception, SystemExit) as error:
            raise InputError(f"the reward {self._name} raised {_describe(error)}") from error
        if values is None or len(values) != len(answers):
            got = f"{result!r:.60}" if values is None else f"{len(values)} values"
            raise InputError(
                f"the reward {self._name} returned {got} for {len(answers)} completions. "
                "It must return a list with one number for each."
            )
        return [self._number(value, a.text) for value, a in zip(values, answers, strict=True)]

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


def _load(name: str) -> Function:
    if name == "exact":
        return exact
    if name == "math":
        return _load_math()
    source, colon, attribute = name.rpartition(":")
    if not colon:
        raise InputError(
            f"unknown reward '{name}'. {suggest(name, BUILT_IN)} Your own is file.py:function."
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


def _load_math() -> Function:
    try:
        from minite.rewards.math_answers import is_correct
    except ImportError as error:
        raise InputError("the math reward needs math-verify: pip install math-verify") from error
    is_correct("\\frac{1}{2}", "0.5")  # Builds the parser before any clock runs.
    return lambda prompts, completions, labels: list(map(is_correct, completions, labels))


def _import_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"minite_reward_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.resolve().parent))  # So that the file can import its neighbours.
    spec.loader.exec_module(module)
    return module


def _describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(frame.filename).parent == Path(__file__).parent or frame.filename.startswith("<")
    place = "" if ours else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
