import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import minite
from minite._native import ops

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
RANGES = {"max": 2688, "four_over_six": 1536, "fp8_exact": 192}


def block(device, *values):
    return torch.tensor([[*values] + [0.0] * (16 - len(values))], device=device)


def with_unit_outer_scale(x):
    return minite.quantize(x, "tensor", amax=2688.0)


@pytest.mark.parametrize("rule", RANGES)
def test_dequantize_follows_the_format(device, rule):
    x = torch.randn(2, 5, 64, device=device)
    q = minite.quantize(x, rule=rule)
    codes = torch.stack([q.codes & 15, q.codes >> 4], -1).flatten(-2).long().cpu()
    scales = q.block_scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, -1).cpu()
    expected = E2M1[codes] * ((scales * q.amax.cpu().view(2, 5, 1)) * (1 / RANGES[rule]))
    assert torch.equal(q.dequantize().cpu(), expected)
    assert (q.dequantize() - x).norm() < 0.11 * x.norm()


@pytest.mark.parametrize(
    ("values", "decoded"),
    [
        ([6.25, 2.5625], [6, 3]),
        ([6 / 512, 3 / 512, 1 / 512], [6 / 512, 3 / 512, 1 / 512]),
        ([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], [0, 1, 1, 2, 2, 4, 4, 6]),
    ],
)
def test_known_blocks(device, values, decoded):
    got = with_unit_outer_scale(block(device, *values)).dequantize()
    torch.testing.assert_close(got, block(device, *decoded), rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    ("towards", "decoded"), [(0, [0, 0.5, 1, 1.5, 2, 3, 4]), (9, [0.5, 1, 1.5, 2, 3, 4, 6])]
)
def test_the_floats_beside_a_tie_go_to_the_nearer_value(target, towards, decoded):
    x = block(target.device, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6)
    x[0, :7] = x[0, :7].nextafter(torch.full_like(x[0, :7], towards))
    got = minite.quantize(x, "tensor", amax=2688.0, backend=target.name).dequantize()
    torch.testing.assert_close(got, block(target.device, *decoded, 6), rtol=2e-7, atol=0)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    seed=st.integers(0, 2**31),
    rows=st.integers(1, 9),
    blocks=st.integers(1, 9),
    exponent=st.integers(-40, 40),
    rule=st.sampled_from(list(RANGES)),
)
def test_properties_of_any_matrix(device, seed, rows, blocks, exponent, rule):
    noise = torch.randn(2, rows, 16 * blocks, generator=torch.Generator().manual_seed(seed))
    x = (noise[0] * noise[1].exp()).to(device)

    def rounded(values):
        return minite.quantize(values, rule=rule).dequantize()

    y = rounded(x)
    assert torch.equal(rounded(-x), -y)
    assert torch.equal(rounded(x * 2.0**exponent), y * 2.0**exponent)
    assert torch.equal(rounded(x[-1:]), y[-1:])
    before, after = x.view(-1, 16), y.view(-1, 16)
    assert (after.gather(1, before.argsort(1)).diff() >= 0).all()
    # Half the widest step, 4 to 6, is a quarter of a block's largest value if that maps to 4.
    assert ((after - before).abs() <= 0.25 * before.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("rule", RANGES)
def test_zeros_decode_to_zeros(device, rule):
    q = minite.quantize(torch.zeros(4, 32, device=device), "tensor", rule=rule)
    assert not q.dequantize().any()


@pytest.mark.parametrize("amax", [None, 4.0])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_fault_stays_visible_in_its_row(device, fault, amax):
    x = torch.randn(3, 32, device=device)
    x[1, 7] = fault
    finite = minite.quantize(x, amax=amax).dequantize().isfinite()
    assert finite[0].all() and finite[2].all() and not finite[1].any()


def test_empty_strided_and_half_inputs(device):
    assert minite.quantize(torch.zeros(0, 32, device=device)).dequantize().shape == (0, 32)
    x = torch.randn(32, 48, device=device).half()
    assert torch.equal(minite.quantize(x.T).codes, minite.quantize(x.T.float().contiguous()).codes)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 40), {}, "multiple of 16, got 40"),
        ((4, 32), {"rule": "best"}, "rule must be one of max, four_over_six, fp8_exact"),
        ((16, 32), {"block": "2d"}, "needs outer='tensor'"),
        ((4, 32), {"block": "2d", "outer": "tensor"}, "number of rows"),
        ((4, 32), {"amax": -1.0}, "not negative"),
        ((4, 32), {"amax": torch.ones(3)}, "needs 4 values"),
        ((4, 32), {"backend": "tpu"}, "backend must be one of auto"),
    ],
)
def test_bad_input_is_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        minite.quantize(torch.ones(shape), **options)


def test_stochastic_rounding_is_unbiased_and_keeps_exact_values(device):
    x = block(device, 6, 0, 0.5, -3, 2.25).repeat(10_000, 1).bfloat16()
    x[0, 0] = 2688
    draws = ops.round_stochastically(x)[1:]
    exact = [0, 1, 2, 3, *range(5, 16)]
    assert torch.equal(draws[:, exact], x[1:, exact])
    assert set(draws[:, 4].tolist()) == {2, 3}
    assert draws[:, 4].float().mean().item() == pytest.approx(2.25, abs=0.02)


def test_stochastic_rounding_follows_the_seed(device):
    x = torch.randn(8, 64, device=device).bfloat16()

    def draw(seed):
        torch.manual_seed(seed)
        return ops.round_stochastically(x)

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))
