"""How the ModelOpt and compressed-tensors layouts name and store an NVFP4 or FP8 layer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minite._native import formats

BLOCK_SIZE = 16
BLOCK_SCALES = "weight_scale"
"""Also the name of an FP8 layer's scales."""
NOTES_FILE = "minite.json"
"""Holds the recipe and each amax, which the layouts have no place for."""
INPUT_RANGE = formats.rule_range("max")
"""Other engines quantise activations by the rule `max`."""
FP8_EXACT_WIDENING = 4.0
"""Stored `fp8_exact` block scales are this much larger: Marlin wants them at 2^-6 or more."""
# The names of compressed-tensors for a whole checkpoint, or for a group of its layers.
NVFP4_FORMAT, FP8_FORMAT, MIXED_FORMAT = (
    "nvfp4-pack-quantized",
    "float-quantized",
    "mixed-precision",
)

_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_LINEAR = re.compile(r".*\.layers\.\d+\..*_proj(\.weight)?")


@dataclass(frozen=True)
class PackedWeight:
    """A matrix of values `code * block scale * amax / span`.

    Of another tool's layer only the quotient is known, so one of `amax` and `span` is then 1.
    """

    codes: Tensor
    block_scales: Tensor
    """uint8, holding E4M3."""
    amax: float
    span: float
    input_amax: float | None = None

    @property
    def multiplier(self) -> Tensor:
        """The float32 outer scale, rounded as online quantising rounds it."""
        return _float32(self.amax) * (1 / _float32(self.span))

    def dequantize(self) -> Tensor:
        # With this amax the rule's own outer scale is 1, up to rounding.
        unit = torch.tensor([INPUT_RANGE], device=self.codes.device)
        values = formats.dequantize(self.codes, self.block_scales, amax=unit, rule="max")
        return values.bfloat16().float().mul_(self.multiplier)  # code * scale is exact in BF16

    def rescaled(self, factor: float) -> PackedWeight:
        """The same values, if the block scales times `factor` are all E4M3 values."""
        scaled = (e4m3_values(self.block_scales) * factor).to(torch.float8_e4m3fn)
        return replace(self, block_scales=scaled.view(torch.uint8), span=self.span * factor)


@dataclass(frozen=True)
class Fp8Weight:
    """A matrix of values `code * its row's multiplier`."""

    codes: Tensor
    """uint8, holding E4M3."""
    multipliers: Tensor

    def dequantize(self) -> Tensor:
        return e4m3_values(self.codes).mul_(self.multipliers[:, None])


StoredWeight = Tensor | PackedWeight | Fp8Weight


@dataclass(frozen=True)
class Layout:
    name: str
    codes: str
    outer_scale: str
    input_scale: str
    divides: bool
    """Whether values are divided by the stored outer scales, or else multiplied."""

    def stored(self, amax: float, span: float) -> Tensor:
        """An outer scale as the file holds it. That of zeros is 1, whose reciprocal is finite."""
        above, below = (span, amax) if self.divides else (amax, span)
        limits = torch.finfo(torch.float32)
        scale = _float32(above) / _float32(below) if amax else _float32(1)
        return scale.clamp(limits.tiny, 1 / limits.tiny).reshape([1] if self.divides else [])

    def tensors(self, layer: str, weight: PackedWeight | Fp8Weight) -> dict[str, Tensor]:
        if isinstance(weight, Fp8Weight):
            # Both layouts multiply by these. That of zeros is 1, as some tools divide by it too.
            scales = weight.multipliers.where(weight.multipliers != 0, 1)
            return {
                f"{layer}.weight": weight.codes.view(torch.float8_e4m3fn),
                f"{layer}.{BLOCK_SCALES}": scales if self is MODELOPT else scales[:, None],
            }
        parts = {
            self.codes: weight.codes,
            BLOCK_SCALES: weight.block_scales.view(torch.float8_e4m3fn),
            self.outer_scale: self.stored(weight.amax, weight.span),
        }
        if weight.input_amax is not None:
            parts[self.input_scale] = self.stored(weight.input_amax, INPUT_RANGE)
        return {f"{layer}.{name}": part.to(weight.codes.device) for name, part in parts.items()}


MODELOPT = Layout("modelopt", "weight", "weight_scale_2", "input_scale", divides=False)
COMPRESSED_TENSORS = Layout(
    "compressed-tensors", "weight_packed", "weight_global_scale", "input_global_scale", divides=True
)
LAYOUTS = {layout.name: layout for layout in (MODELOPT, COMPRESSED_TENSORS)}


def decoded(weight: StoredWeight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def is_linear(parameter: str) -> bool:
    """Whether this is the weight of a layer that a recipe may quantise."""
    return _LINEAR.fullmatch(parameter) is not None


def layer_of(parameter: str) -> str:
    """The name by which recipes and the packed store know a weight's layer."""
    return parameter.removesuffix(".weight")


def stored_layers(parameter: str, shape: Sequence[int]) -> dict[str, list[int]]:
    """The layers of a checkpoint, with their shapes, whose rows make up a parameter."""
    experts = _EXPERTS.fullmatch(parameter)
    if not experts:
        return {layer_of(parameter): list(shape)}
    parts = experts[2].split("_")
    return {
        f"{experts[1]}.{index}.{part}_proj": [shape[1] // len(parts), shape[2]]
        for index in range(shape[0])
        for part in parts
    }


def split_layers(parameter: str, tensor: Tensor) -> dict[str, Tensor]:
    """Views of a linear weight, one for each of its `stored_layers`."""
    layers = stored_layers(parameter, tensor.shape)
    return dict(zip(layers, tensor.flatten(0, -2).chunk(len(layers)), strict=True))


def unfuse(parameter: str, tensor: Tensor) -> dict[str, Tensor]:
    """Fused experts as one matrix for each expert and projection; any other tensor as it is."""
    if tensor.dim() != 3:
        return {parameter: tensor}
    return {
        f"{name}.weight": part.clone() for name, part in split_layers(parameter, tensor).items()
    }


def fused_name(name: str) -> str:
    """The name that engines give to the GEMM of which this layer or weight is a part."""
    name = re.sub(r"\.[qkv]_proj(?=(\.weight)?$)", ".qkv_proj", name)
    return re.sub(r"\.(gate|up)_proj(?=(\.weight)?$)", ".gate_up_proj", name)


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    """The names, with those that run as one GEMM and share outer scales together."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(fused_name(name), []).append(name)
    return list(groups.values())


def e4m3_values(data: Tensor) -> Tensor:
    return data.view(torch.float8_e4m3fn).float()


def _float32(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32)
