"""Every back end's linear layer: right against float64, with the same bits at any row count."""

import pytest
import torch
from conformance import assert_close, assert_same, rms_norm, swiglu
from linear_layers import (
    FORMATS,
    LAYER_TOLERANCE,
    Layer,
    each_format,
    main_formats,
    random_layer,
)

from minite._native import ops

QWEN3_4B = [(6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)]
TILE_WIDTHS = [8, 16, 32, 48, 64, 80, 96, 112, 128, 192, 256]
TILE_BORDERS = [1, *(width + more for width in TILE_WIDTHS for more in (0, 1))]


def check_layer(layer, x, counts):
    whole = layer(x)
    assert_close(f"{len(x)} rows", whole, layer.expected(x), rms=LAYER_TOLERANCE)
    for count in counts:
        first = 37 * count % (len(x) - count + 1)
        rows = slice(first, first + count)
        assert_same(f"{count} rows from {first}, against {len(x)}", layer(x[rows]), whole[rows])


@each_format
@pytest.mark.parametrize(("n", "k"), [(17, 16), (130, 48), (77, 1168)])
def test_shapes_that_do_not_fill_a_tile(target, kind, n, k):
    check_layer(random_layer(target, kind, n, k), target.awkward(131, k), [1, 9, 33])


@main_formats
def test_what_scratch_memory_held_does_not_reach_the_output(target, kind):
    layer, x = random_layer(target, kind, 130, 48), target.normal(129, 48)
    huge = Layer(target, kind, target.normal(256, 64, scale=1e15))
    for rows in (1, 33, 129):
        huge(target.normal(256, 64, scale=1e15))
        assert_close(f"{rows} rows", layer(x[:rows]), layer.expected(x[:rows]), rms=LAYER_TOLERANCE)


@main_formats
@pytest.mark.parametrize(("n", "k"), [(136, 144), (72, 1040)])
def test_bits_do_not_follow_the_row_count(target, kind, n, k):
    layer = random_layer(target, kind, n, k, bias=False)
    check_layer(layer, target.awkward(300, k), TILE_BORDERS)


@pytest.mark.large
@main_formats
@pytest.mark.parametrize(("n", "k"), [(4104, 2064), (2051, 1168)])
def test_every_row_count_to_700(target, kind, n, k):
    check_layer(random_layer(target, kind, n, k), target.awkward(8192, k), range(1, 701))


@pytest.mark.large
@main_formats
@pytest.mark.parametrize("k", [16, 80, 144])
def test_many_rows_with_a_k_shorter_than_the_pipeline(target, kind, k):
    check_layer(random_layer(target, kind, 2051, k), target.awkward(1100, k), [1, 64, 700])


@pytest.mark.large
@pytest.mark.parametrize("kind", ["bf16", "w4a16", "w8a8", "w4a4"])
@pytest.mark.parametrize(("n", "k"), QWEN3_4B)
def test_qwen3_4b_layers(target, kind, n, k):
    layer = random_layer(target, kind, n, k, bias=False)
    middle = [150, 220, 320, 384, 512, 640, 700, 1024, 2048, 3000]  # other tiles on Hopper
    check_layer(layer, target.awkward(8192, k), TILE_BORDERS + middle)


@pytest.mark.large
def test_a_wide_weight_that_ends_within_a_tile_of_two_blocks(target):
    layer = random_layer(target, "w4a4", 19_160, 400)
    check_layer(layer, target.awkward(2048, 400), [129, 191, 192, 193, 255, 256, 383, 500])


@pytest.mark.large
def test_qwen3_4b_head(target):
    layer = random_layer(target, "bf16", 151_936, 2560, bias=False)
    check_layer(layer, target.awkward(600, 2560), TILE_BORDERS)


@pytest.mark.parametrize("kind", ["w4a16", "w8a8", "w4a4", "w4a4_max"])
@pytest.mark.parametrize(("n", "k"), [(1, 16), (130, 48), (200, 400)])
def test_unpack_gives_back_the_packed_codes(target, kind, n, k):
    layer = Layer(target, kind, target.awkward(n, k))
    codes, scales = ops.unpack_weight(layer.weight, n, k, layer.format)
    assert_same("codes", codes, layer.codes)
    assert_same("block scales", scales, layer.scales)


def test_fp8_weights_have_the_bytes_of_torchs_rounding(target):
    weight = target.awkward(37, 208)
    weight[3] = 0
    layer = Layer(target, "w8a8", weight)
    amax = weight.float().abs().amax(1)
    scale = torch.full_like(amax, 448) / amax.where(amax > 0, 448)
    wanted = (weight.float() * scale[:, None]).to(torch.float8_e4m3fn)
    assert_same("codes", layer.codes, wanted.view(torch.uint8))
    torch.testing.assert_close(layer.multipliers, amax / 448, rtol=2e-7, atol=0)


@pytest.mark.parametrize("rows", [4, 40])
def test_fp8_multipliers_give_each_rows_amax_even_of_zeros(target, rows):
    """The FP8 backward pass takes the batch's amax from them."""
    x = target.awkward(rows, 208)
    x[3] = 0
    multipliers = ops.prepare(x, random_layer(target, "w4a8", 16, 208).format)[1]
    assert_same("amax", (multipliers * 448).bfloat16(), x.abs().amax(1))


@each_format
def test_one_hot_rows_read_out_each_weight(target, kind):
    """No sum hides a fault here, so a failure's pattern is that of the wrong layout."""
    weight = target.normal(72, 144)
    weight[:, 16:32] *= 2**-10
    weight[:, 48:64] *= 2**-17  # subnormal block scales
    layer = Layer(target, kind, weight)
    x = torch.eye(144, dtype=torch.bfloat16, device=target.device)
    assert_close("[k, n]", layer(x), layer.expected(x))


@pytest.mark.parametrize("kind", list(FORMATS)[2:])
def test_activations_are_rounded_as_the_format_says(target, kind):
    layer = Layer(target, kind, torch.eye(208, dtype=torch.bfloat16, device=target.device))
    x = target.awkward(24, 208)
    x[3] = 0
    assert_close("a scale for each row", layer(x), layer.expected(x))
    amax = torch.tensor([4.0], device=target.device)
    assert_close("one scale, saturating", layer(x, amax), layer.expected(x, amax))


@pytest.mark.parametrize(
    ("rows", "k"),
    [(40, 64), *(pytest.param(800, k, marks=pytest.mark.large) for k in (2560, 4096, 9728))],
)
def test_activations_get_exactly_the_values_of_their_codes(target, rows, k):
    layer = Layer(target, "w4a4", torch.eye(k, dtype=torch.bfloat16, device=target.device))
    x = target.awkward(rows, k)
    x[1] = target.below(49, k) / 8  # ties
    x[2, 16:] *= 2**-12  # the smallest block scales
    x[3] = 0
    codes, scales, amax = target.quantize(x, "row", "1d", "fp8_exact")
    wanted = ops.dequantize(codes, scales, torch.full_like(amax, 192), "fp8_exact").bfloat16()
    for count in (rows, rows // 3, rows // 4, rows // 8, rows // 30 + 3):
        data, multipliers = ops.prepare(x[:count], layer.format)[:2]
        got = layer.multiply(data, torch.ones_like(multipliers))  # code * block scale
        assert_same(f"{count} rows", got, wanted[:count])


@pytest.mark.parametrize("kind", ["bf16", "w4a8", "w4a4", "w4a4_max"])
@pytest.mark.parametrize("k", [48, 2560, 9728])
@pytest.mark.parametrize("op", ["norm", "add_norm", "swiglu", "geglu"])
def test_fused_row_steps(target, kind, k, op):
    rows = 5 if target.device == "cpu" else 270
    layer = random_layer(target, kind, 16, k)
    gated = op.endswith("glu")
    x = target.normal(rows, 2 * k, scale=3) if gated else target.awkward(rows, k)
    addend = target.normal(rows, k) if op == "add_norm" else None
    gain = None if gated else target.normal(k, scale=0.3, mean=1)

    def prepare(rows, keep_values):
        return ops.prepare(
            x[rows],
            layer.format,
            op.removeprefix("add_"),
            None if addend is None else addend[rows],
            gain,
            epsilon=1e-3,
            keep_values=keep_values,
        )

    data, multipliers, values, total = prepare(slice(None), keep_values=True)
    if gated:
        assert_close("values", values, swiglu(x.double(), op == "geglu"))
    else:
        assert_same("sum", total, x if addend is None else x + addend)
        assert_close("values", values, rms_norm(total.double(), gain.double(), 1e-3))
    out = layer.multiply(data, multipliers)
    assert_same("fused against two steps", out, layer(values))
    assert_same("two rows alone", layer.multiply(*prepare(slice(3, 5), False)[:2]), out[3:5])
    for count in (1, 8, 9, 32, 33, 64, 65, 130, 140):  # the borders between GPU kernels
        *operand, few_values, few_total = prepare(slice(count), keep_values=True)
        assert_same(f"{count} rows", layer.multiply(*operand), out[:count])
        assert_same(f"values of {count} rows", few_values, values[:count])
        if not gated:
            assert_same(f"sums of {count} rows", few_total, total[:count])

    clean = out[:5]
    x[1, 7], x[4, k - 1] = float("nan"), float("inf")
    out = layer.multiply(*prepare(slice(5), False)[:2])
    assert not out[[1, 4]].isfinite().any(), out
    assert_same("rows beside those that are not finite", out[[0, 2, 3]], clean[[0, 2, 3]])


@main_formats
@pytest.mark.parametrize("given_amax", [False, True])
def test_a_value_that_is_not_finite_shows_in_its_row_alone(target, kind, given_amax):
    layer = random_layer(target, kind, 24, 80)
    x = target.normal(6, 80)
    amax = torch.tensor([4.0], device=target.device) if given_amax else None
    clean = layer(x, amax)
    x[1, 70], x[4, 0] = float("nan"), float("inf")
    out = layer(x, amax)
    assert not out[[1, 4]].isfinite().any(), out
    assert_same("other rows", out[[0, 2, 3, 5]], clean[[0, 2, 3, 5]])
