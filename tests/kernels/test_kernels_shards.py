"""A layer that is cut along K, given the whole layer's outer scales, on every back end."""

import pytest
import torch
from conformance import assert_close, assert_same
from linear_layers import Layer, each_format

from minite._native.gemm import PackedLinear
from minite.quant.recipe import Recipe

K = 128


def packed(target, kind, weight, **fields):
    """It skips formats that the back end lacks."""
    recipe = Recipe().replace(**Layer(target, kind, target.normal(16, 16)).format | fields)
    return PackedLinear("layer", recipe.policy_for(""), weight.shape, weight.device)


def largest(amaxes):
    return None if amaxes[0] is None else torch.maximum(*amaxes)


@each_format
@pytest.mark.parametrize("rows", [1, 9, 131])
@pytest.mark.parametrize("experts", [0, 3])
def test_halves_hold_the_codes_of_the_whole(target, kind, rows, experts):
    """Each row of the weight has one value, so the other half adds an exact 0 to each output."""
    weight = target.awkward(max(experts, 1), K).diag_embed().squeeze(0)
    x, offsets = target.awkward(rows, K), target.ints([0, 1, 1, rows]) if experts else None
    whole = packed(target, kind, weight)
    whole.pack(weight)

    halves = weight.chunk(2, -1)
    layers = [packed(target, kind, half) for half in halves]
    inputs = [(half, None, offsets, None) for half in x.chunk(2, -1)]
    amax = largest([one.own_weight_amax(half) for one, half in zip(layers, halves, strict=True)])
    for layer, half in zip(layers, halves, strict=True):
        layer.pack(half, amax=amax)
    amax = largest([one.own_rows_amax(half) for one, half in zip(layers, inputs, strict=True)])
    out = sum(one.forward(half, amax=amax) for one, half in zip(layers, inputs, strict=True))
    assert_same("outputs", out, whole.forward((x, None, offsets, None)))
    if kind != "bf16":
        codes = torch.cat([layer.unpack()[0] for layer in layers], 1)
        assert_same("codes", codes, whole.unpack()[0])


def test_a_weights_gradient_is_added_to_a_total(target):
    weight, x, grad = target.normal(32, K), target.normal(40, K), target.normal(40, 32)
    layer, total = packed(target, "w4a16", weight), target.normal(32, K, dtype=torch.float32)
    layer.pack(weight)
    wanted = total.double() + grad.double().T @ x.double()
    layer.backward(
        (x, None, None, None), weight, grad, wants_input=False, wants_weight=True, total=total
    )
    assert_close("the total", total, wanted)
