"""Swapping the linear layers of any PyTorch model, and swapping them back."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from minite._native.recipes import name_matches, placement
from minite.nn.grouped import Experts
from minite.nn.layer import Layer
from minite.nn.linear import Linear
from minite.nn.projection import BLOCK, padded_shape
from minite.quant.recipe import Recipe, RecipeLike
from minite.quant.staleness import PackedModule
from minite.support.errors import InputError

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# Engines fuse these layers, and then keep one outer scale for them.
_SIBLINGS = [
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
]
_ADDED = ("recipe", "siblings", "projections", "_packed_from", "_packed_at_step", "_original_class")


@dataclass
class Conversion:
    """What `convert` did, by layer name."""

    swapped: dict[str, str] = field(default_factory=dict)
    """How each layer now runs."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each runs as it did before any conversion."""

    def __str__(self) -> str:
        lines = []
        for verb, notes in (("swapped", self.swapped), ("left", self.left)):
            first = {note: name for name, note in reversed(notes.items())}
            for note, count in Counter(notes.values()).items():
                others = f" and {count - 1} more" if count > 1 else ""
                lines.append(f"{verb} {first[note] or 'the layer'}{others}: {note}")
        return "\n".join(lines) or "found no linear layer"


def convert(model: ModuleT, recipe: RecipeLike = "nvfp4", *, quiet: bool = False) -> ModuleT:
    """Makes the linear layers and experts of `model` run by `recipe`, in place, and returns it.

    Parameters, their names and hooks stay as they are. The recipe `bf16` brings the original layers
    back. The report goes to stderr unless `quiet`, and stays in `model.conversion`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"convert takes a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, PackedModule) and not isinstance(model, Layer):
        raise InputError("a minite.Model has its recipe already: use model.with_recipe(recipe)")
    if any(type(module).__module__.startswith("megatron.core.") for module in model.modules()):
        raise InputError("for a Megatron model, use minite.adapters.megatron.convert")
    recipe = Recipe.resolve(recipe)
    if recipe.kv_cache != "bf16":
        raise InputError(
            f"convert leaves attention alone, so it cannot set kv_cache={recipe.kv_cache}"
        )
    layers = {name: module for name, module in model.named_modules() if _weights(name, module)}
    _check_patterns(recipe, layers)
    # Everything that can fail comes before the first change.
    report, special = Conversion(), _special_layers(model)
    for name, module in layers.items():
        if reason := special.get(module) or _reason_to_leave(name, module, recipe):
            report.left[name] = reason
        else:
            report.swapped[name] = describe(_weights(name, module), recipe)
    for name, module in layers.items():
        restore(module)
        if name in report.swapped or isinstance(module, Layer):
            _swap(name, module, recipe)
    for parent in model.modules():
        _link_siblings(parent)
        if report.swapped and isinstance(parent, nn.TransformerEncoderLayer):
            torch.backends.mha.set_fastpath_enabled(False)  # It would read the weights directly.
    model.conversion = report  # type: ignore[assignment]
    if not quiet:
        print(report, file=sys.stderr)
    return model


def _weights(name: str, module: nn.Module) -> dict[str, Any]:
    """The matrices of a module that multiplies by some, under the names that patterns match."""
    own = dict(module.named_parameters(recurse=False))
    if isinstance(module, Experts) or name.endswith("experts"):
        return {f"{name}.{part}": weight for part, weight in own.items() if weight.dim() == 3}
    linear = isinstance(module, nn.Linear | Layer) or type(module).__name__ == "Conv1D"
    return {name: module.weight} if linear else {}


def _check_patterns(recipe: Recipe, layers: dict[str, nn.Module]) -> None:
    names = [part for name, module in layers.items() for part in _weights(name, module)]
    for entry in recipe.entries()[1:]:
        if not any(name_matches(entry["pattern"], name) for name in names):
            example = f" Layers have names like {names[0]}" if names else ""
            raise InputError(
                f"the recipe's pattern '{entry['pattern']}' matches no layer.{example}"
            )


def _special_layers(model: nn.Module) -> dict[nn.Module, str]:
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    special: dict[nn.Module, str] = {}
    for parent in model.modules():
        head = getattr(parent, "get_output_embeddings", lambda: None)()
        adapters = getattr(parent, "adapter_layer_names", ())  # as PEFT's wrappers list them
        for name, child in parent.named_children():
            covered = list(child.modules()) if hasattr(child, "adapter_layer_names") else [child]
            if name in adapters or name.lower().startswith("lora_"):
                reason, covered = "an adapter stays in high precision", list(child.modules())
            elif child is head or name == "lm_head" or id(getattr(child, "weight", None)) in tables:
                reason = "the head stays in high precision"
            elif name in ("gate", "router") and hasattr(parent, "experts"):
                reason = "a router stays in high precision"
            else:
                continue
            special |= {one: reason for one in covered if not isinstance(one, Layer)}
    return special


def _reason_to_leave(name: str, module: nn.Module, recipe: Recipe) -> str:
    weights = _weights(name, module)
    kind = module.__dict__.get("_original_class", type(module))
    if issubclass(kind, Layer):
        return ""
    policies = [recipe.policy_for(part) for part in weights]
    if all(policy["weights"] == policy["backward"] == "bf16" for policy in policies):
        return "the recipe keeps it in BF16"
    if "forward" in module.__dict__:
        return "another library has replaced its forward, as device_map and offloading do"
    if not all(isinstance(weight, nn.Parameter) for weight in weights.values()):
        return "its weight is computed at each call, as with pruning"
    if any(nn.parameter.is_lazy(w) or not w.numel() for w in weights.values()):
        return "it has no weights"
    if name in weights:
        return "" if kind is nn.Linear else f"{kind.__name__} is not plain torch.nn.Linear"
    return _experts_obstacle(module)


def _experts_obstacle(module: Any) -> str:
    gate = getattr(type(module), "_apply_gate", None)
    plain = (
        {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and type(getattr(module, "act_fn", None)).__name__.startswith("SiLU")
        and not getattr(module, "is_transposed", False)
        and getattr(module, "is_concatenated", True)
        and (gate is None or gate.__name__ == "_default_apply_gate")
    )
    if not plain:
        return "these experts are not plain SwiGLU without bias"
    if any(size % BLOCK for size in module.down_proj.shape[1:]):
        return f"the experts' sizes are not multiples of {BLOCK}"
    return ""


def describe(weights: dict[str, Any], recipe: Recipe) -> str:
    """How the weights of these names will run. It raises if their device cannot run them."""
    notes = []
    for part, weight in weights.items():
        policy = recipe.policy_for(part)
        note = "{weights} weights x {activations} activations".format(**policy)
        if not weight.is_meta:
            try:
                note += " on {} ({})".format(*placement(policy, weight.device))
            except ValueError as error:
                raise InputError(f"{part}: {error}") from None
        if (padded := padded_shape(weight.shape, policy)) != list(weight.shape):
            note += f", padded from {list(weight.shape)} to {padded}"
        notes.append(note)
    return "; ".join(dict.fromkeys(notes))


def _swap(name: str, module: Any, recipe: Recipe) -> None:
    # Changing the class keeps the module itself, and so its hooks and every reference to it.
    if not isinstance(module, Layer):
        module._original_class = type(module)
        module.__class__ = Linear if isinstance(module, nn.Linear) else Experts
    module.configure(name, recipe)


def restore(module: nn.Module) -> None:
    """Undoes a conversion of this one module."""
    if original := module.__dict__.get("_original_class"):
        module.__class__ = original
        if "_old_forward" in module.__dict__:  # accelerate's hooks keep a bound method.
            module.__dict__["_old_forward"] = original.forward.__get__(module)
        for attribute in _ADDED:
            module.__dict__.pop(attribute, None)


def _link_siblings(parent: nn.Module) -> None:
    # PEFT puts a wrapper in the place of each layer that it adapts.
    children = {name: getattr(one, "base_layer", one) for name, one in parent.named_children()}
    for names in _SIBLINGS:
        group = tuple(
            child
            for name in names
            if isinstance(child := children.get(name), Linear)
            and child.projections["weight"].policy["weight_outer"] == "tensor"
        )
        for layer in group if len(group) > 1 else ():
            layer.siblings = group
