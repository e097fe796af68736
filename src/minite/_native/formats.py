"""To and from the standard NVFP4 layout: csrc/ops/bindings/format.cpp."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from minite._native import ops
from minite._native.recipes import Policy


class WeightCodes(NamedTuple):
    codes: Tensor
    """uint8 [..., n, k / 2], or FP8's [..., n, k]."""
    block_scales: Tensor
    """uint8 [..., n, k / 16], or FP8's [..., n, 0]."""
    multipliers: Tensor
    """What turns code times block scale into a value. It broadcasts over the rows, [..., n]."""
    amax: Tensor
    """The one behind each multiplier."""


def quantize_weight(
    weight: Tensor, policy: Policy, *, amax: Tensor | None = None, table: Tensor | None = None
) -> WeightCodes:
    """What the packed store holds for a BF16 weight: one GEMM's [n, k], or [experts, n, k].

    With `amax`, the largest `shared_amax` of the whole weight, it may be given a few rows. With a
    rounding `table`, it rounds for the error in the layer's output.
    """
    return WeightCodes(*ops.quantize_weight(weight, policy, amax, table))


def merge_adapter(base: Tensor, a: Tensor, b: Tensor, *, scale: float) -> Tensor:
    """BF16 `base + scale * b @ a` as the packed store makes it, the same on any device."""
    return ops.merge_adapter(base, a, b, scale)


def shared_amax(pieces: Sequence[Tensor], policy: Policy) -> Tensor | None:
    """Float32 [1], over some rows of a weight. None if each row or expert has its own scale."""
    return ops.shared_amax(pieces, policy)


def quantize(
    x: Tensor, *, outer: str, block: str, rule: str, amax: Tensor | None, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, block scales and amax of a BF16 or float32 matrix."""
    return ops.quantize(x, outer, block, rule, amax, backend)


def dequantize(codes: Tensor, block_scales: Tensor, *, amax: Tensor, rule: str) -> Tensor:
    return ops.dequantize(codes, block_scales, amax, rule)


def rule_range(rule: str) -> float:
    """The code times block scale to which the rule maps amax."""
    return ops.rule_range(rule)
