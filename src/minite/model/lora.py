"""Low-rank adapters on a frozen base: their settings, first values and sums. See docs/lora.md."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor

from minite._native.formats import merge_adapter
from minite._native.model import Shapes
from minite.model.layouts import layer_of
from minite.support.options import section, setting

ENDINGS = ("_lora_A", "_lora_B")
"""After a layer's name, these name its adapter's parameters: [..., rank, k] and [..., n, rank]."""


@section("lora")
class LoraOptions:
    """A weight is its frozen base plus `alpha / rank` times the product of two thin matrices."""

    rank: int = setting(0, "Above 0, adapters of this rank train on a frozen model", ge=0, le=256)
    alpha: float = setting(32.0, "An adapter counts `alpha / rank` times", gt=0, le=1e6)
    targets: Literal["all", "attention", "mlp"] = setting(
        "all", "The projections that get adapters. `mlp` takes in the experts"
    )
    seed: int = setting(0, "For the adapters' first values", ge=0, le=2**32 - 1)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def __str__(self) -> str:
        return f"lora.rank={self.rank} lora.alpha={self.alpha:g} lora.targets={self.targets}"


LoraLike = LoraOptions | int | None
"""A number is a rank."""


def resolve(lora: LoraLike) -> LoraOptions | None:
    """None for a model without adapters."""
    options = lora if lora is None or isinstance(lora, LoraOptions) else LoraOptions(lora)
    return options if options and options.rank else None


def first_values(shapes: Shapes, seed: int) -> dict[str, Tensor]:
    """As in PEFT, B is zero. A is drawn on the CPU, so that every device and rank gets the same."""
    generator = torch.Generator().manual_seed(seed)
    factors = {name: torch.zeros(shape, device="cpu") for name, shape in shapes.items()}
    for name, factor in factors.items():
        if name.endswith(ENDINGS[0]):
            bound = 1 / math.sqrt(factor.shape[-1])
            factor.uniform_(-bound, bound, generator=generator)
    return factors


def merged(name: str, base: Tensor, factors: Mapping[str, Tensor], scale: float) -> Tensor:
    """A parameter as the store packs it: with its adapter added, if it has one."""
    a, b = (factors.get(layer_of(name) + ending) for ending in ENDINGS)
    return base if a is None or b is None else merge_adapter(base, a, b, scale=scale)


class MergedWeights(Mapping[str, Tensor]):
    """Parameters by Hugging Face's names. Each is merged when it is asked for, and not kept."""

    def __init__(self, parameters: Mapping[str, Tensor], scale: float) -> None:
        self._parameters, self._scale = parameters, scale
        self._names = [name for name in parameters if not name.endswith(ENDINGS)]

    def __getitem__(self, name: str) -> Tensor:
        return merged(name, self._parameters[name], self._parameters, self._scale)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
