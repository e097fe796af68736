"""Fills nested groups of settings from a YAML file and `key=value` overrides."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from minite.support.errors import InputError, likely_typo
from minite.support.options import explain
from minite.support.text import fold
from minite.support.yaml_tree import Bare, guess_types, parse_yaml, read_yaml

T = TypeVar("T")

_NULLS = ("", "~", "null", "none")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


def load_settings(kind: type[T], file: str | Path | None, overrides: Sequence[str]) -> T:
    values: dict[str, Any] = {}
    tree = read_yaml(file, "config file") if file else None
    if tree is not None and not isinstance(tree, dict):
        raise InputError(f"{file} must hold `key: value` lines, got {tree!r:.60}")
    try:
        for key, value in (tree or {}).items():
            _assign(values, kind, key, value)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"expected key=value, got '{override}'")
        _assign(values, kind, key.lstrip("-+"), Bare(text))
    return _build(kind, "", values)


def flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@cache
def _types(kind: type) -> dict[str, Any]:
    """The type of every section and setting, by dotted key."""
    types = {}
    for name, hint in get_type_hints(kind).items():
        types[name] = hint
        if isinstance(hint, type) and is_dataclass(hint):
            types |= {f"{name}.{key}": inner for key, inner in _types(hint).items()}
    return types


def _assign(values: dict[str, Any], kind: type, typed_key: str, value: Any) -> None:
    types = _types(kind)
    key = fold(typed_key)
    if key not in types:
        _assign_entry(values, types, typed_key, value)
    elif not is_dataclass(types[key]):
        values[key] = _convert(key, value, types[key])
    elif isinstance(value, dict):
        for name, item in value.items():
            _assign(values, kind, f"{key}.{name}", item)
    elif not _is_null(value):
        if f"{key}.path" not in types:
            inner = ", ".join(name for name in types if name.startswith(f"{key}."))
            raise InputError(f"'{key}' is a section, but got {value!r:.60}. Its keys: {inner}.")
        _assign(values, kind, f"{key}.path", value)


def _assign_entry(values: dict[str, Any], types: dict[str, Any], key: str, value: Any) -> None:
    """Sets one entry of a mapping. A name that stood in the mapping's place becomes its `base`."""
    owner, _, entry = key.rpartition(".")
    owner = fold(owner)
    if dict not in _members(types.get(owner)):
        raise InputError(f"unknown key '{key}'. {_hint(owner, fold(entry), list(types))}")
    held = values.get(owner) or {}
    if isinstance(value, Bare) and value.startswith(("[", "{")):
        value = parse_yaml(value, key)
    values[owner] = (held if isinstance(held, dict) else {"base": held}) | {
        entry: guess_types(value)
    }


def _hint(section: str, name: str, keys: list[str]) -> str:
    # The right name in the wrong section is commoner than a slip of the finger.
    moved = [key for key in keys if key.rpartition(".")[2] == name]
    typed = f"{section}.{name}".lstrip(".")
    begun = [key for key in keys if key.startswith(f"{typed}_")]
    meant = "' or '".join(moved or begun) or likely_typo(typed, keys)
    if meant:
        return f"Did you mean '{meant}'?"
    beside = [key for key in keys if key.rpartition(".")[0] == section]
    return f"Choose from: {', '.join(beside or [k for k in keys if '.' not in k])}."


def _build(kind: type[T], prefix: str, values: dict[str, Any]) -> T:
    arguments = {}
    for name, hint in get_type_hints(kind).items():
        if isinstance(hint, type) and is_dataclass(hint):
            arguments[name] = _build(hint, f"{prefix}{name}.", values)
        elif prefix + name in values:
            arguments[name] = values[prefix + name]
    return kind(**arguments)


def _members(hint: Any) -> dict[Any, Any]:
    """The members of a union, under their plain types."""
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return {get_origin(member) or member: member for member in members}


def _is_null(value: Any) -> bool:
    return isinstance(value, Bare) and value.casefold() in _NULLS


def _is_flow(text: str, may_be_text: bool) -> bool:
    """Whether it is a list or a mapping on one line, and no file called `[old] sums.csv`."""
    is_closed = text.rstrip().endswith(("]", "}"))
    return text.startswith(("[", "{")) and (is_closed or not may_be_text)


def _convert(key: str, value: Any, hint: Any) -> Any:
    """The first reading of what was typed that pydantic accepts as a `hint`."""
    members = _members(hint)
    if isinstance(value, Bare) and _is_flow(value, str in members) and {list, dict} & set(members):
        value = parse_yaml(value, key)
    is_item = not (isinstance(value, str) and str in members) and not _is_null(value)
    if list in members and is_item:
        items = value if isinstance(value, list) else [value]
        return [_convert(key, item, get_args(members[list])[0]) for item in items]
    group: Any = next(filter(is_dataclass, members), None)
    if group and isinstance(value, dict):
        entries: dict[str, Any] = {}
        try:
            for name, item in value.items():
                _assign(entries, group, name, item)
            return _build(group, "", entries)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    # "1.000" is one to some people and a thousand to others.
    if int in members and str not in members and str(value).endswith(".000"):
        raise InputError(f"{key} must be a whole number, got '{value}'")
    adapter = TypeAdapter(hint)
    for reading in _readings(value):
        with contextlib.suppress(ValidationError):
            return adapter.validate_python(reading, strict=isinstance(reading, int) or None)
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise explain(key, error) from None


def _readings(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return [guess_types(value)]
    numbers = []
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            digits = value.replace(",", "") if _THOUSANDS.fullmatch(value) else value
            numbers.append(kind(digits if kind is int else value))
    if _is_null(value):
        return [None, {}, [], str(value), "none"]
    texts = [str(value), fold(value)]
    return numbers + texts if isinstance(value, Bare) else texts + numbers
