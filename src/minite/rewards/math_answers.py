"""The `math` reward: whether a completion's final answer equals its label.

A check can run for ever, so only the worker process calls this.
"""

import re
from typing import Any

import math_verify
import sympy

from minite.rewards.answers import spellings

_MAX_ANSWER_CHARS = 2000
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_MARKER = re.compile(r"(?:answer\**\s*:|^\s*####(?=[^\n]*\s*\Z))\**\s*(.+)", re.I | re.M)
_TAGGED = re.compile(r"<answer>\s*([^<]{1,2000}?)\s*</answer>", re.I)
_DISPLAY_OPENING = re.compile(r"(\\\[|\$\$)[ \t]*\n\s*")
_PROSE = re.compile(r"(?<![\\{\w])[^\W\d_]{3,}|\n")
_PERCENT = re.compile(r"\\?%|\\text\{\s*(?:\\?%|percent)\s*\}|\bpercent\b")
_INTEGER = re.compile(r"-?(?:0|[1-9]\d*)")
_EXPONENT = re.compile(r"(-?\d+(?:\.\d+)?)[eE]\+?(-?\d+)")


def final_answer(text: str) -> str:
    """The last box's content, else what follows the last marker, else the whole text."""
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in re.finditer(r"(?<!\\)[{}]", text[box.end() : box.end() + _MAX_ANSWER_CHARS]):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return text[box.end() : box.end() + brace.start()]
    if tagged := _TAGGED.findall(text):
        return final_answer(tagged[-1])
    # Display maths may open on a line of its own.
    marked = _MARKER.findall(_DISPLAY_OPENING.sub(r"\1", text)) or re.findall(
        r"####\s*(.+)\s*\Z", text
    )
    return marked[-1] if marked else text


def _tidy(answer: str) -> str:
    answer = _PERCENT.sub("", answer[-_MAX_ANSWER_CHARS:]).strip().strip("*").rstrip(". ")
    number = _EXPONENT.fullmatch(answer)
    return f"{number[1]} \\times 10^{{{number[2]}}}" if number else answer


def _parse(answer: str, is_label: bool) -> list[Any]:
    """A bare expression is read whole. In a sentence, math-verify looks for the result."""
    if is_label or not _PROSE.search(answer):
        bare = re.sub(r"(?<!\\)(?:\$|\\[()\[\]])", "", answer)
        answer = f"\\boxed{{{bare}}}"
    return math_verify.parse(answer, parsing_timeout=None, raise_on_error=True)


def _differ_in_size(first: Any, second: Any) -> bool:
    """math-verify compares to a fixed number of decimals, so to it all tiny numbers are equal."""
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in (first, second)):
        return False
    tolerance = 1e-4 if first.has(sympy.Float) or second.has(sympy.Float) else 1e-25
    first, second = (value.doit().evalf(40, chop=False) for value in (first, second))
    if not (first.is_finite and second.is_finite):
        return False
    return bool(abs(first - second) > tolerance * max(abs(first), abs(second)))


def is_correct(completion: str, label: object) -> bool:
    return any(_matches(completion, spelling) for spelling in spellings(label))


def _matches(completion: str, label: str) -> bool:
    answer, truth = _tidy(final_answer(completion)), _tidy(final_answer(label))
    if answer == truth or (_INTEGER.fullmatch(answer) and _INTEGER.fullmatch(truth)):
        return answer == truth != ""
    try:
        given, wanted = _parse(answer, is_label=False), _parse(truth, is_label=True)
        equal = math_verify.verify(wanted, given, timeout_seconds=None, raise_on_error=True)
        return equal and not _differ_in_size(wanted[0], given[0])
    except MemoryError:
        raise
    except Exception:  # What sympy cannot read or compare is not the answer.
        return False
