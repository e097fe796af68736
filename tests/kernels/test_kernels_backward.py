"""Every back end's backward kernels, against autograd in float64."""

import pytest
import torch
from conformance import (
    assert_close,
    assert_same,
    rms_norm,
    rope_table,
    split_and_rotate,
    swiglu,
)

from minite._native.gemm import PackedLinear

FP32_SUM = {"rms": 1e-4, "each": 1e-3}


def sizes(names, small, large):
    return pytest.mark.parametrize(names, [*small, pytest.param(*large, marks=pytest.mark.large)])


def leaf(tensor):
    return None if tensor is None else tensor.double().requires_grad_()


@sizes(("rows", "k"), [(1, 16), (37, 576), (9, 5136)], (3000, 2560))
@pytest.mark.parametrize("with_residual", [False, True])
def test_norm(target, rows, k, with_residual):
    x, gain = target.normal(rows, k, scale=0.1), target.normal(k, scale=0.3, mean=1)
    # Mostly along x, so that the term that removes that direction matters.
    grad = target.normal(rows, k) + 20 * x
    residual = target.normal(rows, k, scale=5) if with_residual else None
    grad_x, grad_gain = target.norm_backward(x, gain, 1e-3, grad, residual)
    x, gain = leaf(x), leaf(gain)
    rms_norm(x, gain, 1e-3).backward(grad.double())
    assert_close("grad x", grad_x, x.grad + residual if with_residual else x.grad)
    assert_close("grad gain", grad_gain, gain.grad, **FP32_SUM)


@sizes(("rows", "k"), [(1, 16), (37, 2064)], (3000, 9728))
@pytest.mark.parametrize("gelu", [False, True])
def test_swiglu(target, rows, k, gelu):
    gate_up, grad = target.normal(rows, 2 * k, scale=3), target.normal(rows, k)
    gate_up[0, 0], gate_up[0, 1] = -200, 200
    result, amax = target.swiglu_backward(gate_up, grad, gelu=gelu)
    gate_up = leaf(gate_up)
    swiglu(gate_up, gelu).backward(grad.double())
    assert_close("grad gate and up", result, gate_up.grad)
    assert_same("amax", amax, result.float().abs().max().view(1))


@sizes(
    ("rows", "heads", "kv_heads", "dim"),
    [(37, 9, 3, 64), (70, 4, 1, 128), (9, 2, 1, 256)],
    (3000, 32, 8, 128),
)
@pytest.mark.parametrize("with_norm", [False, True])
def test_rotate(target, rows, heads, kv_heads, dim, with_norm):
    qkv = target.normal(rows, (heads + 2 * kv_heads) * dim)
    positions, rope = target.below(500, rows), rope_table(500, dim, target.device)
    grads = [target.normal(rows, count, dim) for count in (heads, kv_heads, kv_heads)]
    gains = [target.normal(dim, scale=0.3, mean=1) if with_norm else None for _ in "qk"]
    grad_qkv, *grad_gains = target.rotate_backward(
        qkv, positions, rope, heads, kv_heads, *grads, *gains, 0.1
    )
    qkv, gains = leaf(qkv), [leaf(gain) for gain in gains]
    outputs = split_and_rotate(qkv, rope[positions].double(), heads, kv_heads, gains, 0.1)
    torch.autograd.backward(outputs, [grad.double() for grad in grads])
    assert_close("[row, head, dim]", grad_qkv.view(rows, -1, dim), qkv.grad.view(rows, -1, dim))
    if with_norm:
        for name, actual, gain in zip("qk", grad_gains, gains, strict=True):
            assert_close(f"grad {name} gain", actual, gain.grad, **FP32_SUM)


def visible_keys(groups, device):
    """[queries, keys], for groups that each list the rows of a prefix and of its continuations."""
    parts = [(g, p, rows) for g, group in enumerate(groups) for p, rows in enumerate(group)]
    group, part, rows = torch.tensor(parts, device=device).T
    group, part = group.repeat_interleave(rows), part.repeat_interleave(rows)
    return ((group[:, None] == group) & ((part[:, None] == part) | (part == 0))).tril()


@sizes(
    ("groups", "heads", "kv_heads", "dim"),
    [
        ([[64]], 1, 1, 128),
        ([[37], [5, 1, 70, 2], [1], [130, 64, 3]], 6, 2, 128),
        ([[128, 128], [700, 100, 200]], 1, 1, 128),
        ([[37], [5, 1, 70, 2]], 3, 1, 64),
    ],
    ([[255, 2100, 1, 640], [1300], [300, 77]], 8, 2, 128),
)
def test_attend(target, groups, heads, kv_heads, dim):
    rows = sum(map(sum, groups))
    q, k, v, grad = (target.normal(rows, n, dim) for n in (heads, kv_heads, kv_heads, heads))
    results = target.attend_backward(q, k, v, grad, groups)
    inputs = [leaf(x) for x in (q, k, v)]
    torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in inputs), visible_keys(groups, target.device), enable_gqa=True
    ).backward(grad.double().transpose(0, 1))
    for name, actual, given in zip("qkv", results, inputs, strict=True):
        # By row, as early rows have far larger gradients. Some have none, but for rounding.
        errors, norms = (x.norm(dim=(1, 2)) for x in (actual - given.grad, given.grad))
        assert errors.norm() < 0.01 * norms.norm(), name
        assert (errors < 0.02 * norms + 0.05 * norms.mean()).all(), name


@pytest.mark.parametrize("groups", [[[3]], [[2, 3]], [[4, 0]], []])
def test_attend_needs_groups_that_cover_its_rows(target, groups):
    x = target.normal(4, 1, 128)
    with pytest.raises(ValueError, match=r"attend_backward: .* 4"):
        target.attend_backward(x, x, x, x, groups)


@sizes(("rows", "vocab"), [(5, 1003), (3, 8200)], (64, 151_936))
def test_score(target, rows, vocab):
    logits, tokens = target.normal(rows, vocab, scale=2), target.below(vocab, rows)
    grad = target.normal(rows, dtype=torch.float32)
    log_sum_exp = target.score(logits, tokens, 0.7)[2]
    result = target.score_backward(logits, tokens, log_sum_exp, grad, 0.7)
    logits = leaf(logits)
    (logits / 0.7).log_softmax(1)[range(rows), tokens].backward(grad.double())
    # Each on its own, or the chosen token's gradient would hide all the others.
    assert_close("grad logits", result[..., None], logits.grad[..., None])


@sizes(("rows", "k"), [(1, 16), (150, 208)], (3001, 2560))
def test_cast_fp8(target, rows, k):
    x = target.awkward(rows, k) + target.normal(rows, k, scale=0.01)
    amax = x.float().abs().max().view(1)
    plain, transposed, multiplier = target.cast_fp8(x, amax)
    scale = torch.full_like(amax, 448) / amax
    expected = (x.float() * scale).to(torch.float8_e4m3fn).view(torch.uint8)
    assert_same("plain", plain, expected)
    assert_same("transposed", transposed, torch.nn.functional.pad(expected.T, (0, -rows % 16)))
    assert_close("multiplier", multiplier, 1 / scale, rms=1e-6)


@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [
        (300, 48, 80),
        pytest.param(5, 2064, 4112, marks=pytest.mark.large),
        pytest.param(2100, 4880, 2064, marks=pytest.mark.large),
    ],
)
def test_an_fp8_weight_gradient_is_added_to_the_total(target, rows, n, k):
    policy = {"weights": "fp8", "activations": "fp8", "backward": "fp8", "backend": target.name}
    weight, x, grad = target.normal(n, k), target.normal(rows, k), target.normal(rows, n)
    layer = PackedLinear("layer", policy, [n, k], weight.device)
    layer.pack(weight)

    def gradient(total):
        options = {"wants_input": False, "wants_weight": True, "total": total}
        return layer.backward((x, None, None, None), weight, grad, **options)[1]

    before = target.normal(n, k, scale=30, dtype=torch.float32)
    total = before.clone()
    gradient(total)
    assert_close("against a gradient alone", total - before, gradient(None))
    assert_close("against float64", total - before, grad.double().T @ x.double(), rms=0.045, each=1)
