"""Tokens to experts and back: csrc/ops/bindings/routing.cpp.

Indices are trusted, as checking them would wait for the device.
"""

from typing import NamedTuple

from torch import Tensor

from minite._native import ops


class Sorted(NamedTuple):
    """Rows in the order of their experts. All are int32."""

    offsets: Tensor
    """[experts + 1]: where each expert's rows begin."""
    rows: Tensor
    """[tokens, top_k]: the row of each choice."""
    sources: Tensor
    """The token of each row."""


def route(
    num_experts: int, top_k: int, *, logits: Tensor | None = None, experts: Tensor | None = None
) -> Sorted:
    """By a router's `logits`, or by the int32 choices in `experts`."""
    return Sorted(*ops.route(logits, num_experts, top_k, experts=experts, check_values=False)[2:])


def combine(x: Tensor, *, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each token, the weighted sum of its rows of `x`."""
    return ops.combine(x, rows, weights, check_values=False)


def combine_backward(
    x: Tensor, *, rows: Tensor, weights: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `weights`."""
    return ops.combine_backward(x, rows, weights, grad, check_values=False)[:2]
