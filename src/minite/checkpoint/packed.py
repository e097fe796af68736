"""Master weights on their way into an export layout, one GEMM at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from minite._native.formats import quantize_weight, rule_range
from minite._native.recipes import Policy, name_matches
from minite.checkpoint import experts
from minite.model import Model
from minite.model.layouts import (
    FP8_EXACT_WIDENING,
    LAYOUTS,
    MODELOPT,
    Fp8Weight,
    Layout,
    PackedWeight,
    StoredWeight,
    fused_groups,
    is_linear,
    layer_of,
    split_layers,
)
from minite.model.rounding import Tables
from minite.quant.recipe import Recipe, RecipeLike
from minite.quant.staleness import whole
from minite.support.errors import InputError, suggest

FORMATS = (*LAYOUTS, "bf16")

Item = tuple[str, StoredWeight]
"""A tensor under its own name, or a packed weight under its layer's."""


def packed_weights(
    model: nn.Module,
    format: str = "modelopt",
    recipe: RecipeLike | None = None,
    input_amax: Mapping[str, float] | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """The tensors that an export of `model` would hold, for pushing to an outside engine.

    They are made one GEMM at a time on the model's device, and may share memory with BF16
    parameters. Under FSDP2 every rank must run the iterator to its end.

    Args:
        model: a `minite.Model`, or a transformers model of a supported family.
        recipe: by default the model's own, or else `nvfp4`.
        input_amax: static activation scales by layer, as `Model.calibrate` makes them. By default
            the model's own, if it has any.
    """
    layout = find_layout(format)
    recipe = Recipe.resolve(recipe or getattr(model, "recipe", "nvfp4") if layout else "bf16")
    parameters = model.weights() if isinstance(model, Model) else dict(model.named_parameters())
    if not parameters:
        raise InputError("packed_weights needs master weights: load the model with masters=True")
    scales = getattr(model, "input_amax", {}) if input_amax is None else input_amax
    tables = getattr(model, "rounding", {})
    return packed_tensors(
        parameters, lambda name: whole(parameters[name]), layout, recipe, scales, tables
    )


def packed_tensors(
    parameters: Collection[str],
    read: Callable[[str], Tensor],
    layout: Layout | None,
    recipe: Recipe,
    input_amax: Mapping[str, float],
    tables: Tables | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """`packed_weights`, for weights that come from anywhere."""
    check_exportable(recipe, parameters, layout)
    experts.refuse(experts.mixed_by_recipe(recipe, parameters, input_amax))
    items = quantized_items(parameters, read, recipe, input_amax, tables)
    return (pair for item in items for pair in stored_tensors(item, layout).items())


def find_layout(format: str) -> Layout | None:
    """None for plain BF16."""
    if format not in FORMATS:
        raise InputError(f"unknown format '{format}'. {suggest(format, FORMATS)}")
    return LAYOUTS.get(format)


def check_exportable(
    recipe: Recipe, parameters: Iterable[str], layout: Layout | None = None
) -> None:
    names = list(parameters)
    for pattern in (*recipe.keep_bf16, *recipe.overrides):
        if not any(name_matches(pattern, name) for name in [*names, "lm_head"]):
            raise InputError(f"the recipe's pattern '{pattern}' matches no layer")
    for group in fused_groups(filter(is_linear, names)):
        policy, *others = (recipe.policy_for(layer_of(name)) for name in group)
        if any(other != policy for other in others):
            raise InputError(
                f"the recipe must treat {' and '.join(group)} alike: they are one GEMM"
            )
        if policy["weights"] == "nvfp4" and policy["weight_outer"] == "row":
            raise InputError(
                f"{group[0]} has weight_outer=row, which neither layout can hold. "
                "Export with weight_outer=tensor, or as bf16."
            )
    kinds = {
        name: recipe.policy_for(layer_of(name))["weights"] for name in filter(is_linear, names)
    }
    check_fp8(layout, [name for name in kinds if kinds[name] == "fp8"], "nvfp4" in kinds.values())


def check_fp8(layout: Layout | None, fp8_layers: Iterable[str], has_nvfp4: bool) -> None:
    """Under ModelOpt's layout, vLLM reads row scales only for dense layers, and in no mix."""
    for layer in fp8_layers if layout is MODELOPT else ():
        if has_nvfp4 or ".experts." in layer:
            where = "beside NVFP4 layers" if has_nvfp4 else "in experts"
            raise InputError(
                f"{layer_of(layer)} has FP8 weights with a scale for each row, which engines do "
                f"not read from the modelopt layout {where}. Use the format compressed-tensors"
            )


def quantized_items(
    parameters: Iterable[str],
    read: Callable[[str], Tensor],
    recipe: Recipe,
    input_amax: Mapping[str, float],
    tables: Tables | None = None,
) -> Iterator[Item]:
    """What the recipe packs from these parameters, with experts split into layers of their own."""
    for group in fused_groups(parameters):
        tensors = {name: read(name).bfloat16() for name in group}
        if not is_linear(group[0]):
            yield from tensors.items()
            continue
        layers = {k: v for name in group for k, v in split_layers(name, tensors[name]).items()}
        policy = recipe.policy_for(layer_of(group[0]))
        if policy["weights"] == "bf16":
            yield from ((f"{layer}.weight", matrix) for layer, matrix in layers.items())
            continue
        scale = input_amax.get(layer_of(group[0])) if policy["activations"] == "nvfp4" else None
        weight = torch.cat([*tensors.values()]) if len(group) > 1 else tensors[group[0]]
        yield from _quantized_layers(weight, layers, policy, scale, (tables or {}).get(group[0]))


def stored_tensors(item: Item, layout: Layout | None) -> dict[str, Tensor]:
    name, value = item
    if isinstance(value, Tensor):
        return {name: value}
    if layout is None:
        return {f"{name}.weight": value.dequantize().bfloat16()}
    return layout.tensors(name, value)


def _quantized_layers(
    weight: Tensor,
    layers: Mapping[str, Tensor],
    policy: Policy,
    input_amax: float | None,
    table: Tensor | None,
) -> Iterator[Item]:
    """Quantises one GEMM's weight as the store does, and cuts it into the layers it is made of."""
    made = quantize_weight(weight, policy, table=None if table is None else table.to(weight.device))
    if not made.amax.isfinite().all():
        layer = next(name for name, matrix in layers.items() if not matrix.isfinite().all())
        raise InputError(f"{layer}.weight holds NaN or infinity, so it cannot be quantised")
    sizes, rule = [len(matrix) for matrix in layers.values()], policy["rule"]
    if policy["weights"] == "fp8":
        rows = made.codes.flatten(0, -2).split(sizes), made.multipliers.flatten().split(sizes)
        for layer, codes, multipliers in zip(layers, *rows, strict=True):
            yield layer, Fp8Weight(codes.clone(), multipliers.clone())
        return
    by_row = made.amax.cpu().expand(weight.shape[:-1]).flatten()
    columns = made.codes.flatten(0, -2), made.block_scales.flatten(0, -2), by_row
    for layer, codes, scales, amax in zip(layers, *(c.split(sizes) for c in columns), strict=True):
        # Tensors that share memory cannot be saved, and would travel whole.
        own = PackedWeight(
            codes.clone(), scales.clone(), amax[0].item(), rule_range(rule), input_amax
        )
        yield layer, own.rescaled(FP8_EXACT_WIDENING) if rule == "fp8_exact" else own
