"""The model families, by the `model_type` of their config. docs/extending.md adds one."""

from collections.abc import Mapping
from typing import Any, Protocol

from minite.model.families import (
    gemma3,
    llama,
    ministral,
    mistral,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)
from minite.model.keys import Keys


class Family(Protocol):
    """What a family's module defines."""

    @property
    def ARCHITECTURE(self) -> str:
        """The class in transformers."""

    @property
    def DEFAULTS(self) -> Mapping[str, Any]:
        """transformers' values for keys that a config may leave out."""

    def settings(self, config: Keys) -> dict[str, Any]:
        """The fields of `ModelConfig` that are particular to the family. Other flags are off."""


FAMILIES: dict[str, Family] = {
    "gemma3_text": gemma3,
    "llama": llama,
    "ministral": ministral,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "smollm3": smollm3,
}
