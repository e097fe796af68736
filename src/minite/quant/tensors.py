"""Tensors in the standard NVFP4 layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minite._native import formats
from minite.support.errors import InputError


@dataclass(frozen=True)
class Quantized:
    """An NVFP4 tensor of shape [..., K]."""

    codes: Tensor
    """uint8 [..., K/2]: two E2M1 codes a byte, the even element in the low nibble."""
    block_scales: Tensor
    """uint8 [..., K/16]: E4M3."""
    amax: Tensor
    """float32 [1], or one for each row."""
    rule: str

    @property
    def multiplier(self) -> Tensor:
        """What turns code times block scale into a value; one for each amax."""
        return self.amax * (1 / torch.tensor(formats.rule_range(self.rule)))

    def dequantize(self) -> Tensor:
        """The float32 values that the codes stand for."""
        values = formats.dequantize(
            _rows(self.codes), _rows(self.block_scales), amax=self.amax, rule=self.rule
        )
        return values.view(*self.codes.shape[:-1], values.shape[-1])


def quantize(
    x: Tensor,
    outer: str = "row",
    block: str = "1d",
    rule: str = "max",
    amax: Tensor | float | None = None,
    *,
    backend: str = "auto",
) -> Quantized:
    """Quantises along the last dimension, which must be a multiple of 16.

    Args:
        outer: "row" gives each row its own outer scale, "tensor" gives all rows one.
        block: "1d" for blocks of 16, or "2d" for 16x16 tiles, which need `outer="tensor"`.
        rule: how block scales are chosen: "max", "four_over_six" or "fp8_exact".
        amax: used in place of the largest magnitude; larger values saturate.

    NaN or infinity in `x` makes its amax, and so its dequantised values, non-finite.
    """
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dim() == 0:
        got = f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"quantize: x must be a float tensor with a last dimension, got {got}")
    matrix = _rows(x.detach() if x.dtype == torch.bfloat16 else x.detach().float())
    if amax is not None:
        amax = _given_amax(amax, matrix, per_row=outer == "row")
    codes, scales, amax = formats.quantize(
        matrix, outer=outer, block=block, rule=rule, amax=amax, backend=backend
    )
    leading = x.shape[:-1]
    return Quantized(
        codes.view(*leading, codes.shape[1]), scales.view(*leading, scales.shape[1]), amax, rule
    )


def _rows(x: Tensor) -> Tensor:
    return torch.atleast_2d(x).flatten(0, -2)


def _given_amax(amax: Tensor | float, matrix: Tensor, per_row: bool) -> Tensor:
    given = torch.as_tensor(amax, dtype=torch.float32, device=matrix.device).detach().flatten()
    wrong = given[~(given.isfinite() & (given >= 0))]
    if len(wrong):
        raise InputError(f"quantize: amax must be finite and not negative, got {wrong[0].item()}")
    finite = matrix.isfinite().all(1) if per_row else matrix.isfinite().all().view(1)
    if len(given) not in (1, len(finite)):
        raise InputError(f"quantize: amax needs {len(finite)} values, got {len(given)}")
    return torch.where(finite, given, torch.nan)
