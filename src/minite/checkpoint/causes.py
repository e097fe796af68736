"""Judges whether a packed weight stands for a matrix, and if not, finds the likely cause."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from minite.model.layouts import PackedWeight, StoredWeight, decoded

# Sound NVFP4 has a relative RMS error of about 0.1, and keeps the values' size to about 1%.
_LARGEST_ERROR = 0.25
_LARGEST_DRIFT = 0.04
_LARGEST_ROW_ERROR = 0.7
_SAMPLED_ROWS = 32
_SAME_DIRECTION = 0.9


class Fault(NamedTuple):
    tensor: str
    cause: str


def relative_error(values: Tensor, wanted: Tensor) -> float:
    return ((values - wanted).norm() / wanted.norm().clamp_min(1e-30)).item()


def resembles(values: Tensor, wanted: Tensor) -> bool:
    """Whether quantising alone explains the difference."""
    return (
        relative_error(values, wanted) <= _LARGEST_ERROR
        and abs(_size_ratio(values, wanted) - 1) <= _LARGEST_DRIFT
        and not len(_wrong_rows(values, wanted))
    )


def likely_cause(weight: StoredWeight, layer: str, gemm: Mapping[str, Tensor]) -> str:
    """`gemm` has the right values of `layer`, and of the layers that are fused with it."""
    wanted = gemm[layer]
    if isinstance(weight, PackedWeight):
        for cause, repaired in _repairs(weight):
            if resembles(repaired.dequantize(), wanted):
                return cause
    values = decoded(weight).float()
    ratio = _size_ratio(values, wanted)
    if abs(ratio - 1) > _LARGEST_DRIFT and ratio > 0 and resembles(values / ratio, wanted):
        cause = f"has a wrong outer scale: its values are {ratio:.3g} times the model's"
        forced = ". Fused layers were likely quantised with unshared scales, then given one of them"
        return cause + forced * (len(gemm) > 1)
    if len(gemm) > 1 and (origin := _origin_of_rows(values, layer, gemm)):
        return f"holds rows from elsewhere in {origin}: the fused layer was split wrongly"
    error = relative_error(values, wanted)
    return f"differs from the model's (relative error {error:.3g}): is it from other weights?"


def _repairs(weight: PackedWeight) -> Iterator[tuple[str, PackedWeight]]:
    codes = weight.codes
    swapped = replace(weight, codes=codes << 4 | codes >> 4)
    yield "has swapped nibbles: the even element belongs in the low one", swapped
    if weight.amax:
        inverted = replace(weight, amax=weight.span, span=weight.amax)
        yield "has a reciprocal outer scale: the two layouts store opposite ones", inverted
    rows, columns = weight.block_scales.shape
    if rows % 128 == 0 and columns % 4 == 0:
        tiles = weight.block_scales.view(rows // 128, columns // 4, 32, 4, 4)
        plain = replace(weight, block_scales=tiles.transpose(1, 3).reshape(rows, columns))
        yield "has swizzled block scales: a checkpoint holds them in plain row order", plain


def _size_ratio(values: Tensor, wanted: Tensor) -> float:
    energy = wanted.square().sum()
    return ((values * wanted).sum() / energy).item() if energy else 1.0


def _wrong_rows(values: Tensor, wanted: Tensor) -> Tensor:
    # A small row among large ones may round to zero in a sound checkpoint.
    sizes = wanted.norm(dim=1)
    limits = _LARGEST_ROW_ERROR * sizes.clamp_min(sizes.square().mean().sqrt())
    return ((values - wanted).norm(dim=1) > limits).nonzero().flatten()


def _origin_of_rows(values: Tensor, layer: str, gemm: Mapping[str, Tensor]) -> str | None:
    """The part of the GEMM that holds most of the rows that are out of place here."""
    wrong = _wrong_rows(values, gemm[layer])
    sample = normalize(values[wrong[:: len(wrong) // _SAMPLED_ROWS + 1]], dim=1)
    found = {
        name: (sample @ normalize(part, dim=1).T).amax(1) > _SAME_DIRECTION
        for name, part in gemm.items()
    }
    if torch.stack(list(found.values())).any(0).sum() * 2 <= len(sample):
        return None
    return max(found, key=lambda name: int(found[name].sum())).rpartition(".")[2]
