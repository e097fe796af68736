"""Checked values from a Hugging Face config."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from minite.support.errors import InputError

Keys = Mapping[str, Any]
"""The contents of config.json over the family's defaults, without those that are null."""

_T = TypeVar("_T")


def size(config: Keys, key: str, default: int | None = None, least: int = 1) -> int:
    value = config.get(key, default)
    if value is None:
        raise InputError(f"the model's config has no {key}")
    if type(value) is not int or not least <= value < 2**31:
        wanted = "a positive integer" if least == 1 else f"an integer of {least} or more"
        raise InputError(f"the model's {key} must be {wanted}, got {value!r}")
    return value


def flag(config: Keys, key: str) -> bool:
    value = config.get(key, False)
    if value not in (True, False):
        raise InputError(f"the model's {key} must be true or false, got {value!r}")
    return bool(value)


def per_layer(config: Keys, key: str, choices: Sequence[_T], rule: Callable[[int], _T]) -> list[_T]:
    """One of `choices` for each layer: from the list at `key`, or by `rule` if there is none."""
    count = size(config, "num_hidden_layers")
    values = config[key] if key in config else [rule(index) for index in range(count)]
    if (
        not isinstance(values, list | tuple)
        or len(values) < count
        or any(value not in choices for value in values)
    ):
        raise InputError(
            f"the model's {key} must list {' or '.join(map(str, choices))} for each of its "
            f"{count} layers, got {values!r}"
        )
    return list(values[:count])
