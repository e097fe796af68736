"""The precision policy, as plain data. docs/recipes.md explains each field."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch

from minite._native import recipes
from minite.support.errors import InputError, suggest
from minite.support.text import fold
from minite.support.yaml_tree import guess_types, read_yaml

_NAMED: dict[str, dict[str, str]] = {
    "bf16": {"weights": "bf16", "activations": "bf16"},
    "fp8": {"weights": "fp8", "activations": "fp8"},
    "nvfp4": {},
    "w4a8": {"activations": "fp8"},
    "w4a16": {"activations": "bf16"},
    "nvfp4-tensor": {"rule": "max", "activation_outer": "tensor"},
    "nvfp4-fast": {"kv_cache": "fp8", "backward": "fp8"},
}
# Of all devices and builds, as a recipe may be meant for another machine.
BACKENDS = ("auto", "cpu", "reference", "hopper", "blackwell", "tensor_core", "vendor")
LAYER_FIELDS = (
    "weights",
    "activations",
    "rule",
    "weight_block",
    "weight_outer",
    "activation_outer",
    "backward",
    "backend",
)


@dataclass(frozen=True)
class Recipe:
    """What is quantised, and how. The defaults are the recipe `nvfp4`."""

    weights: str = "nvfp4"
    activations: str = "nvfp4"
    rule: str = "fp8_exact"
    weight_block: str = "1d"
    weight_outer: str = "tensor"
    activation_outer: str = "row"
    kv_cache: str = "bf16"
    backward: str = "bf16"
    backend: str = "auto"
    keep_bf16: tuple[str, ...] = ()
    """Patterns of the layers that stay in BF16, whatever `overrides` says."""
    overrides: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict, hash=False)
    """For each pattern, the fields that change in the layers it matches. Later ones win."""

    def __post_init__(self) -> None:
        for name in (*LAYER_FIELDS, "kv_cache"):
            _need(isinstance(getattr(self, name), str), name, "text", getattr(self, name))
        patterns: Any = [self.keep_bf16] if isinstance(self.keep_bf16, str) else self.keep_bf16
        listed = isinstance(patterns, list | tuple) and all(isinstance(p, str) for p in patterns)
        _need(listed, "keep_bf16", "a list of name patterns", patterns)
        object.__setattr__(self, "keep_bf16", tuple(patterns))
        object.__setattr__(self, "overrides", _checked_overrides(self.overrides))
        for text in (text for entry in self.entries() for text in entry.values()):
            _need(text.isprintable(), "each value", "printable text", text)
        for backend in (entry.get("backend", "auto") for entry in self.entries()):
            _need(backend in BACKENDS, "backend", f"one of {', '.join(BACKENDS)}", backend)
        try:
            recipes.gap_reason(self.entries())
        except ValueError as error:
            raise InputError(f"recipe: {error}") from None

    @staticmethod
    def names() -> list[str]:
        """The names that `named` takes."""
        return list(_NAMED)

    @classmethod
    def named(cls, name: str) -> Recipe:
        """A built-in recipe, such as "nvfp4"."""
        if not isinstance(name, str) or name.strip().lower() not in _NAMED:
            raise InputError(f"unknown recipe '{name}'. {suggest(str(name), _NAMED)}")
        return cls().replace(**_NAMED[name.strip().lower()])

    @classmethod
    def resolve(cls, recipe: RecipeLike, base: Recipe | None = None) -> Recipe:
        """Takes a recipe in any form that `recipe=` accepts.

        That is a `Recipe`; a name or a YAML path, with optional changes after commas, as in
        "nvfp4,kv_cache=fp8,down_proj:activations=fp8"; or a mapping of fields, whose optional
        `base` names the recipe to start from. Without one it starts from `base`, or from nvfp4.
        """
        if isinstance(recipe, Recipe):
            return recipe
        if isinstance(recipe, os.PathLike):
            return cls._read(Path(recipe))
        if isinstance(recipe, Mapping):
            if isinstance(recipe.get("base"), str):
                base = cls.resolve(recipe["base"])
                recipe = {key: value for key, value in recipe.items() if key != "base"}
            return cls._from_fields(recipe, base)
        if not isinstance(recipe, str):
            raise InputError(f"recipe must be a name, a YAML path or a mapping, got {recipe!r}")
        if "," in recipe and os.path.isfile(recipe):
            return cls._read(Path(recipe))
        first, *edits = (part.strip() for part in recipe.split(","))
        is_path = first.lower().endswith((".yaml", ".yml", ".json")) or os.sep in first
        return (cls._read(Path(first)) if is_path else cls.named(first))._edited(edits)

    def replace(self, /, **changes: Any) -> Recipe:
        """A copy with some fields changed."""
        fields = [field.name for field in dataclasses.fields(self)]
        for name in changes:
            if name not in fields:
                raise InputError(f"unknown recipe field '{name}'. {suggest(name, fields)}")
        if changes.get("weights") in ("bf16", "fp8"):
            changes.setdefault("activations", changes["weights"])
        return dataclasses.replace(self, **changes)

    def everywhere(self, /, **changes: str) -> Recipe:
        """As `replace`, but no override keeps a value of its own for these fields.

        FP8 weights keep their activations, as they take no others.
        """
        overrides = {
            pattern: {name: value for name, value in fields.items() if name not in changes}
            for pattern, fields in self.overrides.items()
        }
        if "activations" in changes and changes.get("weights", self.weights) == "fp8":
            activations = changes.pop("activations")
            for fields in overrides.values():
                if fields.get("weights") == "nvfp4":
                    fields["activations"] = activations
        return self.replace(**changes, overrides=overrides)

    def to_dict(self) -> dict[str, Any]:
        """Every field, as plain data that `resolve` reads back."""
        return dataclasses.asdict(self) | {"keep_bf16": list(self.keep_bf16)}

    @property
    def gap_reason(self) -> str:
        """Why sampler and learner may disagree. Empty if the recipe guarantees zero gap."""
        return recipes.gap_reason(self.entries())

    @property
    def zero_gap(self) -> bool:
        """Whether sampler and learner are sure to agree bit for bit."""
        return not self.gap_reason

    def policy_for(self, layer_name: str) -> dict[str, str]:
        """The fields in force in one linear layer, such as "model.layers.0.mlp.up_proj"."""
        return recipes.policy_for(self.entries(), layer_name)

    def entries(self) -> list[dict[str, str]]:
        """The form that the C++ core reads: the fields, then each override with its pattern."""
        plain = {"weights": "bf16", "backward": "bf16"}
        changes = [*self.overrides.items(), *((pattern, plain) for pattern in self.keep_bf16)]
        own = {name: getattr(self, name) for name in (*LAYER_FIELDS, "kv_cache")}
        return [own, *({"pattern": pattern, **fields} for pattern, fields in changes)]

    def __str__(self) -> str:
        """The shortest text that `resolve` turns into this recipe, with `nvfp4-fast` spelt out."""
        own = self.entries()[0].items()
        spellings = [
            [name, *(f"{k}={v}" for k, v in own if v != getattr(Recipe.named(name), k))]
            for name in _NAMED
            if Recipe.named(name).weights == self.weights
            and name != "nvfp4-fast"
            and (name != "nvfp4-tensor" or self.activation_outer == "tensor")
        ]
        parts = min(spellings, key=len)
        parts += [f"{p}:{k}={v}" for p, fields in self.overrides.items() for k, v in fields.items()]
        return ",".join(parts + [f"keep_bf16={pattern}" for pattern in self.keep_bf16])

    @classmethod
    def _from_fields(cls, fields: Mapping[str, Any], base: Recipe | None) -> Recipe:
        """Here `base` is a name, so that no file can lead to another."""
        changes = _tidied(fields)
        start = cls.named(changes.pop("base")) if "base" in changes else base or cls()
        return start.replace(**changes)

    @classmethod
    def _read(cls, path: Path) -> Recipe:
        fields = guess_types(read_yaml(path, "recipe"))
        if not isinstance(fields, dict):
            raise InputError(f"{path} must hold recipe fields, such as `kv_cache: fp8`")
        try:
            return cls._from_fields(fields, None)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def _edited(self, edits: list[str]) -> Recipe:
        overrides = {pattern: dict(fields) for pattern, fields in self.overrides.items()}
        changes: dict[str, Any] = {"keep_bf16": self.keep_bf16, "overrides": overrides}
        for edit in edits:
            key, equals, value = (part.strip() for part in edit.partition("="))
            pattern, _, field = key.rpartition(":")
            if not equals or key == "overrides":
                raise InputError(f"recipe: write field=value or pattern:field=value, got '{edit}'")
            if pattern:
                overrides.setdefault(pattern, {})[field] = value
            elif fold(field) == "keep_bf16":
                changes["keep_bf16"] += (value,)
            else:
                changes[field] = value
        return self.replace(**_tidied(changes))


RecipeLike: TypeAlias = Recipe | str | os.PathLike[str] | Mapping[str, Any]


def check_backward(
    name: str, policy: Mapping[str, str], grouped: bool, device: torch.device
) -> None:
    """Refuses a backward mode that the card lacks, before a forward pass is spent on it."""
    if policy["backward"] != "fp8" or device.type != "cuda":
        return
    major, minor = torch.cuda.get_device_capability(device)
    if major != 9 if grouped else (major, minor) < (8, 9):
        needed = "with experts needs a Hopper GPU (sm_90)" if grouped else "needs sm_89 or later"
        raise InputError(
            f"{name}: backward=fp8 {needed}, but this card is sm_{major}{minor}. Use backward=bf16"
        )


def _tidied(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Fields as people type them: in any letter case, or left empty. Patterns stay as they are."""
    tidy: dict[str, Any] = {}
    for key, value in fields.items():
        name = fold(str(key))
        if name in tidy:
            raise InputError(f"recipe: '{name}' is given twice")
        if name in ("keep_bf16", "overrides") and value is None:
            continue
        if name == "overrides" and isinstance(value, Mapping):
            value = {p: _tidied(v) if isinstance(v, Mapping) else v for p, v in value.items()}
        elif name != "keep_bf16" and isinstance(value, str):
            value = value.strip().lower()
        tidy[name] = value
    return tidy


def _need(holds: bool, name: str, kind: str, value: object) -> None:
    if not holds:
        raise InputError(f"recipe: {name} must be {kind}, got {value!r}")


def _checked_overrides(overrides: Any) -> dict[str, dict[str, str]]:
    _need(isinstance(overrides, Mapping), "overrides", "a mapping of patterns to fields", overrides)
    for pattern, fields in overrides.items():
        _need(isinstance(fields, Mapping), f"overrides.{pattern}", "a mapping of fields", fields)
        for name, value in fields.items():
            if name not in LAYER_FIELDS:
                raise InputError(
                    f"recipe: the override '{pattern}' cannot set '{name}'. "
                    f"{suggest(str(name), LAYER_FIELDS)}"
                )
            _need(isinstance(value, str), f"overrides.{pattern}.{name}", "text", value)
    return {str(pattern): dict(fields) for pattern, fields in overrides.items()}
