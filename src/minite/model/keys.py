"""Checked values from a Hugging Face config."""

from collections.abc import Mapping
from typing import Any

from minite.support.errors import InputError

Keys = Mapping[str, Any]
"""The contents of config.json over the family's defaults, without those that are null."""


def size(config: Keys, key: str, default: int | None = None) -> int:
    value = config.get(key, default)
    if value is None:
        raise InputError(f"the model's config has no {key}")
    if type(value) is not int or not 0 < value < 2**31:
        raise InputError(f"the model's {key} must be a positive integer, got {value!r}")
    return value


def flag(config: Keys, key: str) -> bool:
    value = config.get(key, False)
    if value not in (True, False):
        raise InputError(f"the model's {key} must be true or false, got {value!r}")
    return bool(value)
