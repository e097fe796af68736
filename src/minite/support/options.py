"""Declares groups of settings: frozen dataclasses that pydantic checks."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic

from minite.support.errors import InputError, suggest

T = TypeVar("T")

_CONFIG = pydantic.ConfigDict(extra="forbid")
_LIMITS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_KINDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "string": "text"}
_KINDS |= {"list": "a list", "dict": "a mapping", "dataclass": "a mapping"}


def _path_text(value: Any) -> Any:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str) and os.path.expanduser(text).startswith("~"):
        raise InputError(f"{text!r} names no user's home folder. Write `~/` for your own.")
    return text


PathText = Annotated[str, pydantic.BeforeValidator(_path_text)]


def setting(default: Any, description: str, **limits: float) -> Any:
    """A field with its line in the manual. A callable default is a factory.

    `limits` are pydantic's: `ge`, `gt`, `le` and `lt`. A number that is only limited from below
    may be as large as the core's 32-bit integers.
    """
    if limits and not {"le", "lt"} & set(limits):
        limits["le"] = 2**31 - 1
    metadata = {"description": description, **limits}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass_transform(frozen_default=True)
def section(name: str = "") -> Callable[[type[T]], type[T]]:
    """Makes a class a frozen dataclass whose bad values raise InputError, named `name.field`.

    Rules that join several fields go in `__post_init__`.
    """

    def declare(plain: type[T]) -> type[T]:
        kind: Any = pydantic.dataclasses.dataclass(plain, frozen=True, config=_CONFIG)
        validate = kind.__init__

        @functools.wraps(validate)
        def __init__(self: T, /, *args: Any, **kwargs: Any) -> None:
            try:
                validate(self, *args, **kwargs)
            except pydantic.ValidationError as error:
                field = next(iter(error.errors()[0]["loc"]), "")
                if isinstance(field, int):  # It was given by position.
                    field = dict(enumerate(kind.__dataclass_fields__)).get(field, field)
                raise explain(f"{name}.{field}".strip("."), error) from None

        kind.__init__ = __init__
        return kind

    return declare


def describe(kind: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """The dotted key, default and description of every setting, in the order of declaration."""
    for field in dataclasses.fields(kind):
        factory = field.default_factory
        if dataclasses.is_dataclass(factory):
            yield from describe(factory, f"{prefix}{field.name}.")
        else:
            default = factory() if callable(factory) else field.default
            yield prefix + field.name, default, field.metadata["description"]


def explain(key: str, error: pydantic.ValidationError) -> Exception:
    """pydantic's finding as one sentence. Of a union, it has one finding for each member."""
    findings = error.errors()
    for finding in findings:
        value, context = finding["input"], finding.get("ctx", {})
        if "error" in context:
            return context["error"]
        if "argument" in finding["type"]:
            return TypeError(f"{key}: {finding['msg']}")
        if finding["type"] == "literal_error":
            names = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            hint = suggest(str(value), names)
            return InputError(f"{key} must be a known name, got {value!r:.60}. {hint}")
        for name in _LIMITS.keys() & context.keys():
            limit = f"{_LIMITS[name]} {context[name]:,.15g}" if value == value else "a number"
            return InputError(f"{key} must be {limit}, got {value}")
    found = [finding["type"].split("_")[0] for finding in findings]
    kinds = dict.fromkeys(_KINDS[kind] for kind in found if kind in _KINDS) or ["another value"]
    return InputError(f"{key} must be {' or '.join(kinds)}, got {findings[0]['input']!r:.60}")
