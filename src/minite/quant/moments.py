"""AdamW's two moments, in FP32 or as one byte a value with a scale for each block.

Blocks lie within rows, so the bytes do not depend on how a parameter is sharded.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Moments = Mapping[str, Tensor]

_LARGEST_BLOCK, _SMALLEST_BLOCK = 128, 16


class _Code(NamedTuple):
    """A magnitude is its block's largest times (code / top) ** (2 ** roots)."""

    dtype: torch.dtype
    roots: int
    least: int


_CODES = {
    "exp_avg": _Code(torch.int8, roots=1, least=0),
    # Its root divides the step, so it must never round to 0.
    "exp_avg_sq": _Code(torch.uint8, roots=2, least=1),
}
KINDS = tuple(f"{name}{part}" for name in _CODES for part in ("", "_codes", "_scales"))
"""All keys that `Moments` may have."""


def layout(shape: Sequence[int], in_bytes: bool) -> dict[str, tuple[list[int], torch.dtype]]:
    """The tensors for a parameter of this shape. Vectors and very narrow matrices stay in FP32."""
    block = math.gcd(shape[-1], _LARGEST_BLOCK) if len(shape) > 1 else 1
    if not in_bytes or block < _SMALLEST_BLOCK:
        return {name: ([*shape], torch.float32) for name in _CODES}
    scales = [*shape[:-1], shape[-1] // block], torch.float32
    codes = {f"{name}_codes": ([*shape], code.dtype) for name, code in _CODES.items()}
    return codes | {f"{name}_scales": scales for name in _CODES}


def num_bytes(shape: Sequence[int], in_bytes: bool) -> int:
    return sum(math.prod(size) * dtype.itemsize for size, dtype in layout(shape, in_bytes).values())


def read(moments: Moments, device: torch.device) -> list[Tensor]:
    """Both moments in FP32: the stored tensors themselves, if they are that and on `device`."""
    here = {kind: tensor.to(device, non_blocking=True) for kind, tensor in moments.items()}
    return [
        here[name] if name in here else _decode(here[f"{name}_codes"], here[f"{name}_scales"], code)
        for name, code in _CODES.items()
    ]


def write(moments: Moments, values: Sequence[Tensor], step: int) -> None:
    """`step` chooses which way each value rounds."""
    for (name, code), value in zip(_CODES.items(), values, strict=True):
        if name not in moments:
            scales = moments[f"{name}_scales"]
            codes, largest = _encode(value.unflatten(-1, (scales.shape[-1], -1)), code, step)
            moments[f"{name}_codes"].copy_(codes.flatten(-2), non_blocking=True)
            scales.copy_(largest, non_blocking=True)
        elif value is not moments[name]:
            moments[name].copy_(value, non_blocking=True)


def _encode(blocks: Tensor, code: _Code, step: int) -> tuple[Tensor, Tensor]:
    top, sizes = torch.iinfo(code.dtype).max, blocks.abs()
    largest = sizes.amax(-1)
    sizes /= largest.where(largest > 0, 1).unsqueeze(-1)
    for _ in range(code.roots):
        sizes.sqrt_()
    # Rounding to nearest would lose every decay of less than half a code. These thresholds cover
    # [0, 1) evenly along a block and over the steps, and need no generator to resume exactly.
    places = torch.arange(blocks.shape[-1], device=blocks.device)
    thresholds = (places * 773 + step * 633 % 1024) % 1024 / 1024
    sizes.mul_(top).add_(thresholds).floor_().clamp_(code.least, top)
    return sizes.copysign_(blocks).to(code.dtype), largest


def _decode(codes: Tensor, scales: Tensor, code: _Code) -> Tensor:
    values = codes.float().div_(torch.iinfo(code.dtype).max).unflatten(-1, (scales.shape[-1], -1))
    for _ in range(code.roots):
        values *= values.abs()
    return values.mul_(scales.unsqueeze(-1)).flatten(-2)
