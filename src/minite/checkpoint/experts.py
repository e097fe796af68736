"""Mixtures of experts that other engines would misread.

vLLM runs a layer's experts as one module with one scheme for gate, up and down. Where the file
stores some of them otherwise, it reads scales that were never set.
"""

from collections.abc import Container, Iterable, Iterator, Mapping

from minite.checkpoint.causes import Fault
from minite.model.layouts import is_linear, layer_of, stored_layers
from minite.model.reader import ModelReader, Shapes
from minite.quant.recipe import Recipe
from minite.support.errors import InputError

ADVICE = (
    "Give gate_up_proj and down_proj of the experts one recipe, with a pattern such as "
    "mlp.experts, or export as bf16"
)


def mixed_by_recipe(
    recipe: Recipe, parameters: Iterable[str], calibrated: Container[str] | None = None
) -> Iterator[Fault]:
    """In an export with input scales for the layers in `calibrated`, by default for all."""

    def scheme(layer: str) -> str:
        policy = recipe.policy_for(layer)
        if policy["weights"] != "nvfp4":
            return policy["weights"].upper()
        has_scale = calibrated is None or layer in calibrated
        return "W4A4" if policy["activations"] == "nvfp4" and has_scale else "W4A16"

    layers = map(layer_of, filter(_of_experts, parameters))
    return _mixed({layer: scheme(layer) for layer in layers})


def mixed_in_files(reader: ModelReader, shapes: Shapes) -> Iterator[Fault]:
    def scheme(layer: str) -> str:
        if not reader.is_packed(layer):
            return "FP8" if reader.is_fp8(layer) else "BF16"
        return "W4A16" if reader.input_amax(layer) is None else "W4A4"

    layers = (s for name in filter(_of_experts, shapes) for s in stored_layers(name, shapes[name]))
    return _mixed({layer: scheme(layer) for layer in layers})


def refuse(mixed: Iterable[Fault]) -> None:
    for fault in mixed:
        raise InputError(f"{fault.tensor} {fault.cause}. {ADVICE}")


def _of_experts(parameter: str) -> bool:
    return ".experts." in parameter and is_linear(parameter)


def _mixed(schemes: Mapping[str, str]) -> Iterator[Fault]:
    examples: dict[str, dict[str, str]] = {}
    for layer, scheme in schemes.items():
        mlp, _, part = layer.partition(".experts.")
        examples.setdefault(f"{mlp}.experts", {}).setdefault(scheme, part)
    for experts, found in examples.items():
        if len(found) > 1:
            kinds = " and ".join(f"{part} as {scheme}" for scheme, part in found.items())
            yield Fault(experts, f"has {kinds}, but engines read all of them by one scheme")
