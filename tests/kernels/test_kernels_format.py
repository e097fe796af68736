"""Every back end quantises to the same bytes."""

import pytest
import torch
from conformance import assert_same
from safetensors.torch import load_file

from minite._native import ops

RULES = ["max", "four_over_six", "fp8_exact"]
MODES = [("row", "1d"), ("tensor", "1d"), ("tensor", "2d")]
PARTS = ["codes", "block_scales", "amax"]


def test_quantize_matches_the_vectors(target, shared):
    vectors = load_file(shared / "vectors" / "nvfp4.safetensors")
    modes = [name.removesuffix(".codes") for name in vectors if name.endswith(".codes")]
    assert len(modes) == 72
    for mode in modes:
        case, outer, block, rule = mode.split(".")
        result = target.quantize(vectors[f"input.{case}"].to(target.device), outer, block, rule)
        for part, actual in zip(PARTS, result, strict=True):
            assert_same(f"{mode}.{part}", actual, vectors[f"{mode}.{part}"])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_quantize_matches_reference(target, rule, dtype):
    x = (target.awkward(48, 304).float() * 1.001).to(dtype)
    for outer, block in MODES:
        largest = x.float().abs().amax(1) if outer == "row" else x.float().abs().max().view(1)
        for amax in (None, largest / 3):
            result = target.quantize(x, outer, block, rule, amax)
            used = largest if amax is None else amax
            expected = ops.quantize(x.cpu(), outer, block, rule, used.cpu(), "reference")
            for part, actual, wanted in zip(PARTS, result, expected, strict=True):
                assert_same(f"{outer} {block} {part}, amax given: {used is amax}", actual, wanted)


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_amax_shows_a_value_that_is_not_finite(target, value):
    x = target.normal(9, 528)
    x[7, 515] = value
    assert_same("rows", target.quantize(x, "row")[2], x.float().abs().amax(1))
    assert_same("matrix", target.quantize(x, "tensor")[2], x.float().abs().max().view(1))


@pytest.mark.large
def test_quantize_past_element_two_to_the_31(target):
    x = torch.zeros(65_537, 32_768, dtype=torch.bfloat16, device=target.device)
    x[-1:] = target.normal(1, 32_768)
    for outer in ("row", "tensor"):
        alone = target.quantize(x[-1:], outer)
        for part, actual, wanted in zip(PARTS, target.quantize(x, outer), alone, strict=True):
            assert_same(f"{outer} {part}", actual[-1:], wanted)
