"""Linear layers and their single kernels: csrc/ops/bindings/{layer,gemm}.cpp."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minite._native import classes, ops
from minite._native.recipes import Policy

Inputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
"""BF16 rows, a norm's gain, and a grouped layer's offsets and sources."""


class PackedLinear:
    """A packed weight of `shape`, after the row-wise step `op`: copy, norm, swiglu or geglu."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        shape: Sequence[int],
        device: torch.device,
        *,
        has_bias: bool = False,
        op: str = "copy",
        epsilon: float = 0.0,
    ) -> None:
        self._core = classes.PackedLinear.create(name, policy, shape, has_bias, op, epsilon, device)

    def pack(
        self, weight: Tensor, *, bias: Tensor | None = None, amax: Tensor | None = None
    ) -> None:
        """For a part of a weight, `amax` is the largest `own_weight_amax` of all parts."""
        self._core.pack(weight, bias, amax)

    def own_weight_amax(self, weight: Tensor) -> Tensor | None:
        """One for each outer scale. None for BF16 weights."""
        return self._core.own_weight_amax(weight)

    def own_rows_amax(self, inputs: Inputs) -> Tensor | None:
        """One for each outer scale of the input. None if no scale follows from the input."""
        return self._core.own_rows_amax(inputs)

    def unpack(self) -> tuple[Tensor, Tensor, Tensor]:
        """The codes, block scales and multipliers that `forward` reads, row by row."""
        return self._core.unpack()

    def forward(self, inputs: Inputs, *, amax: Tensor | None = None) -> Tensor:
        """For some columns of an input, `amax` is the largest `own_rows_amax` of all columns."""
        return self._core.forward(inputs, amax)

    def backward(
        self,
        inputs: Inputs,
        weight: Tensor,
        grad: Tensor,
        *,
        wants_input: bool,
        wants_weight: bool,
        amax: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Sequence[Tensor | None]:
        """The gradients of x (of its rows, with sources), the weight and the gain.

        The weight's is added to the FP32 `total`, if there is one.
        """
        return self._core.backward(inputs, weight, grad, wants_input, wants_weight, amax, total)

    def input_amax(self) -> Tensor:
        """Of a layer with a static activation scale. Writing to it sets the scale."""
        return self._core.input_amax()

    def set_calibrating(self, calibrating: bool) -> None:
        self._core.set_calibrating(calibrating)


class Operand(NamedTuple):
    data: Tensor
    multipliers: Tensor | None


def prepare(
    x: Tensor,
    policy: Policy,
    *,
    op: str = "copy",
    gain: Tensor | None = None,
    epsilon: float = 0.0,
    amax: Tensor | None = None,
) -> Operand:
    """The row-wise step and the quantising of its result. Under BF16, `data` is that result."""
    return Operand(*ops.prepare(x, policy, op, None, gain, epsilon, amax)[:2])


def pack_weight(codes: Tensor, block_scales: Tensor, policy: Policy) -> Tensor:
    """From the standard layout to that of the policy's back end."""
    return ops.pack_weight(codes, block_scales, policy)


def gemm(
    x: Operand, weight: Tensor, policy: Policy, *, multipliers: Tensor | None, k: int
) -> Tensor:
    return ops.gemm(x.data, x.multipliers, weight, multipliers, k, policy)
