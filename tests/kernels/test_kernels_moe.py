"""Every back end's routing and grouped GEMM: right against torch, and the same for each token
whatever else is in the batch."""

from itertools import pairwise

import pytest
import torch
from conformance import assert_close, assert_same
from linear_layers import LAYER_TOLERANCE, main_formats, random_layer

from minite._native import ops


def check_sorting(experts, offsets, rows, sources, num_experts):
    order = experts.flatten().argsort(stable=True)
    counts = experts.flatten().bincount(minlength=num_experts)
    assert_same("offsets", offsets, torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int())
    assert_same("rows", rows, order.argsort().view_as(experts).int())
    assert_same("sources", sources, (order // experts.shape[1]).int())


def check_route(target, tokens, num_experts, top_k, normalize):
    logits = (target.normal(tokens, num_experts) * 4).round() / 2  # with many ties, and -0
    logits[::7] = 0
    experts, weights, *sorting = target.route(logits, num_experts, top_k, normalize)
    wanted = (logits.float() + 0).argsort(dim=1, descending=True, stable=True)[:, :top_k]
    assert_same("experts", experts, wanted.int())
    shares = logits.double().softmax(1).gather(1, wanted)
    assert_close("weights", weights, shares / shares.sum(1, True) if normalize else shares, 1e-5)
    check_sorting(experts, *sorting, num_experts)
    replayed = target.route(logits, num_experts, top_k, normalize, experts)
    assert_same("weights of the same experts, given", replayed[1], weights)
    alone = target.route(logits[-1:], num_experts, top_k, normalize)
    assert_same("weights of a token alone", alone[1], weights[-1:])


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("tokens", [1, 33, 64, 65, 300])
@pytest.mark.parametrize(("num_experts", "top_k"), [(3, 3), (128, 8), (130, 1), (512, 32)])
def test_route(target, tokens, num_experts, top_k, normalize):
    check_route(target, tokens, num_experts, top_k, normalize)


@pytest.mark.parametrize("copies", [1, 100])
def test_router_ties_go_to_the_lowest_ids(target, copies):
    logits = target.ints([[1, 3, 1, 1], [2, 2, 2, 2]] * copies).bfloat16()
    assert target.route(logits, 4, 2, True)[0].tolist() == [[1, 0], [0, 1]] * copies


@pytest.mark.large
@pytest.mark.parametrize("tokens", [4096, 4097, 20_481])
def test_route_at_scale(target, tokens):
    check_route(target, tokens, 128, 8, normalize=True)


@pytest.mark.parametrize("tokens", [5, 200])
def test_given_experts_may_repeat(target, tokens):
    given = target.below(3, tokens, 6) * 4
    experts, _, *sorting = target.route(None, 10, 6, False, given)
    assert_same("experts", experts, given)
    check_sorting(given, *sorting, 10)


@pytest.mark.parametrize("normalize", [False, True])
def test_a_nan_logit_shows_in_its_token_alone(target, normalize):
    logits = target.normal(3, 40)
    clean = target.route(logits, 40, 4, normalize)[1]
    logits[1, 37] = torch.nan
    experts, weights, *sorting = target.route(logits, 40, 4, normalize)
    assert weights[1].isnan().all()
    assert len(set(experts[1].tolist()) & set(range(40))) == 4
    assert_same("other tokens", weights[::2], clean[::2])
    check_sorting(experts, *sorting, 40)


@pytest.mark.parametrize(("tokens", "top_k", "width"), [(1, 1, 16), (37, 8, 2048), (5, 11, 1040)])
def test_combine_and_its_backward(target, tokens, top_k, width):
    x = target.normal(tokens * top_k, width)
    rows = target.normal(len(x), dtype=torch.float32).argsort().view(tokens, top_k).int()
    weights = target.normal(tokens, top_k, dtype=torch.float32)
    other = target.normal(tokens, width)
    chosen = x[rows].double()
    assert_close("plain sum", target.combine(x, rows), chosen.sum(1))
    out = target.combine(x, rows, weights, other)
    assert_close("weighted sum", out, other + (chosen * weights[..., None]).sum(1))
    alone = target.combine(x[rows[-1]], target.ints([[*range(top_k)]]), weights[-1:], other[-1:])
    assert_same("a token alone", alone, out[-1:])

    grad_x, grad_weights, amax = target.combine_backward(x.clone(), rows, weights, other)
    assert_same("grad_x", grad_x[rows], (weights[..., None] * other[:, None]).bfloat16())
    assert_close("grad_weights", grad_weights, (chosen * other[:, None]).sum(2), rms=1e-4)
    assert_close("amax", amax, grad_x.abs().max().view(1))


def test_cast_fp8_pads_each_experts_run(target):
    x = target.normal(150, 144)
    amax = x.float().abs().max().view(1)
    sources = target.ints([*range(70, 150), *[-1] * 11, *range(70), *[-1] * 15])
    expected = target.cast_fp8(x, amax)[0]
    plain, transposed, _ = target.cast_fp8(x, amax, sources=sources)
    assert_same("plain", plain, expected)
    assert_same("transposed", transposed, (expected[sources] * (sources >= 0)[:, None]).T)


class Experts:
    def __init__(self, target, kind, count, n, k):
        self.layers = [random_layer(target, kind, n, k, bias=False) for _ in range(count)]
        self.target, self.k = target, k
        self.format = self.layers[0].format | {"grouped": "true"}
        self.multipliers = None
        weights = [layer.weight for layer in self.layers]
        if kind != "bf16":
            packed = [ops.pack_weight(each.codes, each.scales, self.format) for each in self.layers]
            weights = [torch.nn.functional.pad(each, (0, -len(each) % 256)) for each in packed]
            self.multipliers = torch.stack([layer.multipliers for layer in self.layers])
        self.weight = torch.stack(weights)

    def multiply(self, x, offsets, sources):
        operand = ops.prepare(x, self.format)[:2]
        weight = self.weight, self.multipliers, self.k, self.format
        return ops.grouped_gemm(*operand, *weight, offsets, sources)

    def __call__(self, x, choices):
        """[tokens, top_k, n]"""
        *_, offsets, rows, sources = self.target.route(
            None, len(self.layers), choices.shape[1], False, choices
        )
        out = self.multiply(x, offsets, sources)
        assert_same("rows gathered beforehand", self.multiply(x[sources], offsets, None), out)
        return out[rows], offsets, sources, out

    def check(self, x, choices, counts):
        whole, offsets, sources, out = self(x, choices)
        runs = zip(self.layers, pairwise(offsets.tolist()), strict=True)
        expected = [layer.expected(x[sources[a:b]]) for layer, (a, b) in runs if b > a]
        assert_close("[sorted row, n]", out, torch.cat(expected), rms=LAYER_TOLERANCE)
        for count in counts:
            last = self(x[-count:], choices[-count:])[0]
            assert_same(f"the last {count} of {len(x)} tokens", last, whole[-count:])


@main_formats
@pytest.mark.parametrize(("n", "k"), [(16, 16), (144, 48), (80, 784)])
def test_grouped_gemm(target, kind, n, k):
    """Expert 1 gets every token, and 0, 4 and 7 none."""
    others = target.ints([2, 3, 3, 3, 5, 5, 6])[target.below(7, 150)]
    choices = torch.stack([others, torch.ones_like(others)], 1)
    Experts(target, kind, 8, n, k).check(target.awkward(150, k), choices, [1, 9, 20, 64])


@pytest.mark.large
@pytest.mark.parametrize("kind", ["bf16", "w8a8", "w4a4"])
@pytest.mark.parametrize(("n", "k"), [(1536, 2048), (2048, 768)])
def test_qwen3_30b_experts(target, kind, n, k):
    popularity = target.normal(128, dtype=torch.float32)
    choices = (target.normal(4096, 128) + popularity).topk(8).indices.int()
    experts = Experts(target, kind, 128, n, k)
    experts.check(target.awkward(4096, k), choices, [1, 8, 32, 65, 128, 257, 512, 1500])
