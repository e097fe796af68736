"""Puts the codes of a quantised checkpoint into a model as they are, without quantising again."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from minite._native.model import PackedStore, StoredCodes
from minite.model.layouts import (
    FP8_EXACT_WIDENING,
    Fp8Weight,
    PackedWeight,
    e4m3_values,
    fused_groups,
    is_linear,
    layer_of,
    stored_layers,
)
from minite.model.reader import ModelReader, Shapes
from minite.quant.recipe import Recipe
from minite.support.errors import InputError

# For each valid byte of a stored block scale: whether `fp8_exact` allows it, once narrowed again.
_NARROWED = e4m3_values(torch.arange(0x7F, dtype=torch.uint8)) / FP8_EXACT_WIDENING
_PRODUCTS = _NARROWED[:, None] * torch.tensor([0.5, 1, 1.5, 2, 3, 4, 6])
_WIDENED_EXACT = (_PRODUCTS.to(torch.float8_e4m3fn).float() == _PRODUCTS).all(1)


def fit_recipe(reader: ModelReader, shapes: Shapes, named: Recipe | None) -> Recipe:
    """The recipe that runs the checkpoint's own weights.

    Without a named one, that is how other engines run it. A named one is changed only where it
    would take other weights than the stored ones.
    """
    groups = [
        (
            [layer_of(name) for name in group],
            [s for n in group for s in stored_layers(n, shapes[n])],
        )
        for group in fused_groups(filter(is_linear, shapes))
    ]
    packed = [group for group in groups if all(map(reader.is_packed, group[1]))]
    recipe = named or _as_served(reader, packed)

    kept, inexact, fp8, decoded = [], [], [], ["lm_head"] * _is_quantised(reader, ["lm_head"])
    for names, layers in groups:
        policy = recipe.policy_for(names[0])
        if all(map(reader.is_fp8, layers)) and (reader.is_w8a8 or policy["weights"] == "fp8"):
            fp8 += names if policy["weights"] == "nvfp4" else []
        elif not all(map(reader.is_packed, layers)):
            kept += names if policy["weights"] != "bf16" else []
            decoded += names if _is_quantised(reader, layers) else []
        elif policy["weights"] == "fp8":
            raise InputError(
                f"{reader.folder} holds {names[0]} as NVFP4, which weights=fp8 would quantise "
                "again. Name no recipe, or w4a8, or use the model's BF16 checkpoint"
            )
        elif policy["weights"] == "nvfp4" and policy["rule"] == "fp8_exact":
            inexact += [] if all(_is_fp8_exact(reader, layer) for layer in layers) else names
    if decoded:
        _warn(reader, f"{_some(decoded)} cannot run as stored, and will be decoded to BF16")
    if fp8 and named:
        _warn(reader, f"{_some(fp8)} will run as stored, with weights=fp8")
    if inexact:
        _warn(reader, f"the block scales of {_some(inexact)} need rule=max, not fp8_exact")
    if 0 < len(inexact) == sum(len(names) for names, _ in packed) and not recipe.overrides:
        recipe, inexact = recipe.replace(rule="max"), []
    changes = {name: {**recipe.overrides.get(name, {}), "rule": "max"} for name in inexact}
    changes |= {name: {"weights": "fp8", "activation_outer": "row"} for name in fp8}
    others = {pattern: v for pattern, v in recipe.overrides.items() if pattern not in changes}
    return recipe.replace(keep_bf16=(*recipe.keep_bf16, *kept), overrides=others | changes)


def load_codes(reader: ModelReader, store: PackedStore, device: torch.device) -> dict[str, float]:
    """Fills the store of a fitted recipe, and returns its static activation scales."""
    input_amax: dict[str, float] = {}
    for index, block in enumerate(store.blocks):
        plain: dict[str, Tensor] = {}
        quantised = {}
        for slot in (slot for slot in block if not slot.borrowed):
            if not slot.is_quantised:
                for name, shape in slot.shapes.items():
                    plain[name] = reader.read(name, shape).to(device, torch.bfloat16)
                continue
            if slot.policy["weights"] == "fp8":
                tensors, amax = _read_fp8_gemm(reader, slot.shapes), None
            else:
                tensors, amax = _read_gemm(reader, slot.shapes, slot.policy["rule"])
            first = next(iter(slot.shapes))
            quantised[first] = StoredCodes(*(tensor.to(device) for tensor in tensors))
            if amax is not None and store.has_static_scale(layer_of(first)):
                input_amax |= dict.fromkeys(map(layer_of, slot.shapes), amax)
        store.load(index, plain=plain, quantised=quantised)
    return input_amax


def _read_gemm(reader: ModelReader, shapes: Shapes, rule: str) -> tuple[list[Tensor], float | None]:
    """The codes, block scales and row multipliers of one GEMM, and its input's largest amax.

    Each part keeps its own outer scale.
    """
    parts: list[PackedWeight] = []
    for part in (part for item in shapes.items() for part in reader.layers(*item).values()):
        assert isinstance(part, PackedWeight)
        parts.append(part.rescaled(1 / FP8_EXACT_WIDENING) if rule == "fp8_exact" else part)
    columns = [(p.codes, p.block_scales, p.multiplier.expand(len(p.codes))) for p in parts]
    scales = [part.input_amax for part in parts if part.input_amax is not None]
    return [torch.cat(column) for column in zip(*columns, strict=True)], max(scales, default=None)


def _read_fp8_gemm(reader: ModelReader, shapes: Shapes) -> list[Tensor]:
    columns = []
    for part in (part for item in shapes.items() for part in reader.layers(*item).values()):
        assert isinstance(part, Fp8Weight)
        columns.append((part.codes, part.codes[:, :0], part.multipliers))
    return [torch.cat(column) for column in zip(*columns, strict=True)]


def _as_served(reader: ModelReader, packed: Sequence[tuple[list[str], list[str]]]) -> Recipe:
    if not reader.has_nvfp4:
        return Recipe.named("fp8")
    weights_only = [g for g in packed if any(reader.input_amax(s) is None for s in g[1])]
    if len(weights_only) == len(packed):
        is_exact = all(_is_fp8_exact(reader, s) for _, layers in packed for s in layers)
        return Recipe.named("w4a16").replace(rule="fp8_exact" if is_exact else "max")
    overrides = {name: {"activations": "bf16"} for names, _ in weights_only for name in names}
    return Recipe(rule="max", activation_outer="static", overrides=overrides)


def _is_fp8_exact(reader: ModelReader, layer: str) -> bool:
    counts = reader.block_scales(layer).flatten().bincount(minlength=len(_WIDENED_EXACT))
    return not counts[~_WIDENED_EXACT].any()


def _is_quantised(reader: ModelReader, layers: Sequence[str]) -> bool:
    return any(reader.is_packed(layer) or reader.is_fp8(layer) for layer in layers)


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _warn(reader: ModelReader, message: str) -> None:
    warnings.warn(f"{reader.folder}: {message}", stacklevel=4)
