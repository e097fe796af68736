"""Finds values in a record by the names that people give its columns."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from minite.data.records import Row
from minite.data.skips import UnusableRow
from minite.support.errors import InputError, suggest
from minite.support.terminal import named
from minite.support.text import fold

_PLACEHOLDER = re.compile(r"\{\{([A-Za-z_][\w. -]*)\}\}|(?<!\\boxed)\{([A-Za-z_][\w. -]*)\}")


def find(record: Any, key: str) -> Any:
    """The value at a dotted key, or None. Letter case is ignored if there is no exact match."""
    if isinstance(record, list):
        record = {str(index): item for index, item in enumerate(record)}
    if not isinstance(record, dict):
        return None
    names = (key,) if key in record else _spellings(tuple(record), key)
    if not names:
        head, dot, rest = key.partition(".")
        return find(find(record, head), rest) if dot else None
    value = record[names[0]]
    is_repeated = isinstance(record, Row) and names[0] in record.repeated
    if is_repeated or (len(names) > 1 and any(record[name] != value for name in names)):
        raise InputError(f"the column '{names[0]}' is there twice. Rename or remove one of them.")
    return value


def require(record: dict[str, Any], key: str) -> Any:
    value = find(record, key)
    if value is not None:
        return value
    if _has(record, key):
        raise UnusableRow(f"'{key}' is empty")
    raise UnusableRow(f"there is no column '{key}'. {suggest(key, _keys(record))}")


def choose(record: dict[str, Any], candidates: Sequence[str], setting: str | None) -> str | None:
    """The first candidate with a value. Having none is an error, if `setting` is given."""
    for key in candidates:
        if find(record, key) is not None:
            return key
    empty = next((key for key in candidates if _has(record, key)), None)
    if setting is None:
        return empty
    if empty or len(candidates) == 1:
        require(record, empty or candidates[0])
    raise UnusableRow(
        f"found none of the columns {', '.join(candidates)}. "
        f"Set {named(setting)} to one of: {', '.join(_keys(record))}."
    )


def as_text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, float):
        if math.isnan(value):  # How data frames write an empty cell.
            return ""
        if value.is_integer() and abs(value) <= 2**53:
            value = int(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def placeholders(template: str) -> list[str]:
    return [doubled or single for doubled, single in _PLACEHOLDER.findall(template)]


def fill(template: str, record: dict[str, Any]) -> str:
    """`{a}` is column a. `{{a}}` is that column in braces or, if there is none, the text `{a}`."""

    def value(match: re.Match[str]) -> str:
        doubled, key = match[1], match[1] or match[2]
        if find(record, key) is not None or _has(record, key):
            text = as_text(require(record, key))
            return f"{{{text}}}" if doubled else text
        if doubled:
            return f"{{{key}}}"
        raise UnusableRow(
            f"there is no column '{key}'. {suggest(key, _keys(record))} If {{{key}}} in "
            f"{named('data.prompt_template')} is meant as literal braces, write {{{{{key}}}}}."
        )

    return _PLACEHOLDER.sub(value, template)


@lru_cache(maxsize=1024)
def _spellings(names: tuple[str, ...], key: str) -> tuple[str, ...]:
    return tuple(name for name in names if fold(str(name)) == fold(key))


def _has(record: dict[str, Any], key: str) -> bool:
    return bool(_spellings(tuple(_keys(record)), key))


def _keys(record: dict[str, Any], depth: int = 3) -> Iterator[str]:
    for name, value in record.items():
        if isinstance(value, dict) and depth:
            yield from (f"{name}.{key}" for key in _keys(value, depth - 1))
        else:
            yield str(name)
