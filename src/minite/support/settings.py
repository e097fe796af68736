"""Fills nested dataclasses from a YAML file and `key=value` overrides."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from minite.support.errors import InputError, suggest
from minite.support.text import fold
from minite.support.yaml_tree import Bare, guess_types, parse_yaml, read_yaml

T = TypeVar("T")

_NULLS = ("", "~", "null", "none")
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_NAMES |= {list: "a list", dict: "a mapping", NoneType: "null"}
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
    if not any(get_origin(choice) is dict for choice in _choices(types.get(owner))):
        # The right name in the wrong section is commoner than a slip of the finger.
        moved = [name for name in types if name.rpartition(".")[2] == fold(entry)]
        hint = f"Did you mean '{moved[0]}'?" if len(moved) == 1 else suggest(key, types)
        raise InputError(f"unknown key '{key}'. {hint}")
    held = values.get(owner) or {}
    if isinstance(value, Bare) and value.startswith(("[", "{")):
        value = parse_yaml(value, key)
    values[owner] = ({"base": held} if isinstance(held, str) else held) | {
        entry: guess_types(value)
    }


def _build(kind: type[T], prefix: str, values: dict[str, Any]) -> T:
    arguments = {}
    for name, hint in get_type_hints(kind).items():
        if isinstance(hint, type) and is_dataclass(hint):
            arguments[name] = _build(hint, f"{prefix}{name}.", values)
        elif prefix + name in values:
            arguments[name] = values[prefix + name]
    return kind(**arguments)


def _choices(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _is_null(value: Any) -> bool:
    return isinstance(value, Bare) and value.casefold() in _NULLS


def _convert(key: str, value: Any, hint: Any) -> Any:
    choices = _choices(hint)
    kinds = [get_origin(choice) or choice for choice in choices]
    if NoneType in kinds and _is_null(value):
        return None
    if isinstance(value, Bare) and value.startswith(("[", "{")) and {list, dict} & set(kinds):
        value = parse_yaml(value, key)
    if dict in kinds and (isinstance(value, dict) or _is_null(value)):
        return guess_types(value) if isinstance(value, dict) else {}
    if list in kinds:
        items = value if isinstance(value, list) else [] if _is_null(value) else [value]
        return [_convert(key, item, get_args(hint)[0]) for item in items]
    if isinstance(value, str):
        for kind, choice in zip(kinds, choices, strict=True):
            if kind is Literal:
                name = "none" if _is_null(value) else fold(value)
                if name not in get_args(choice):
                    raise InputError(f"unknown {key} '{value}'. {suggest(value, get_args(choice))}")
                return name
            with contextlib.suppress(ValueError, KeyError):
                return _scalar(value, kind, may_be_text=str in kinds)
    wanted = " or ".join(_NAMES.get(kind, "a name") for kind in kinds)
    raise InputError(f"{key} must be {wanted}, got {value!r:.60}")


def _scalar(text: str, kind: Any, may_be_text: bool) -> Any:
    if kind is str:
        return str(text)
    if kind is bool:
        return _BOOLEANS[text.strip().casefold()]
    if kind not in (int, float) or (may_be_text and not isinstance(text, Bare)):
        raise ValueError(text)
    if kind is int:
        with contextlib.suppress(ValueError):
            return int(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
    number = float(text)
    # "1.000" is one to some people and a thousand to others.
    if math.isnan(number) or (kind is int and (not number.is_integer() or text.endswith(".000"))):
        raise ValueError(text)
    return kind(number)
