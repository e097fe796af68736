"""Rounding for the error in a layer's output: the tables, and where they must travel."""

import pytest
import torch
from conformance import assert_same

import minite
from minite._native import ops
from minite.model.divergence import Text, divergence
from minite.ptq.rounding import fit_rounding, rounding_table

TEXT = Text([[1, 5, 9], [1, 8], [7]], [[*range(10, 60)], [*range(90, 40, -1)], [4, 4, 200]])
CODES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def correlated_moments(k, directions=24):
    factors = torch.randn(k, directions) * torch.logspace(0.5, -0.5, directions)
    return factors @ factors.T + torch.diag(torch.rand(k) + 0.2)


def rounded(weight, table, recipe="nvfp4", backend="auto"):
    policy = minite.Recipe.resolve(recipe).policy_for("")
    return ops.quantize_weight(weight, policy, None, table, backend)[:3]


def values_of(codes, scales, multiplier):
    units = scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, 1) * multiplier
    return CODES[torch.stack([codes & 15, codes >> 4], 2).flatten(1).long()] * units, units


def textbook_gptq(weight, moments, units):
    """Column by column with the inverse's Cholesky factor, on given grids, in float64."""
    weight, upper = weight.double(), torch.linalg.cholesky(moments.double().inverse(), upper=True)
    for i in range(weight.shape[1]):
        grid = units[:, i, None].double() * CODES
        nearest = grid.gather(1, (grid - weight[:, i, None]).abs().argmin(1, keepdim=True))
        weight[:, i:] -= (weight[:, i, None] - nearest) / upper[i, i] * upper[i, i:]
    return weight.float()


def test_the_error_in_the_output_is_as_small_as_by_the_whole_hessian():
    weight, moments = torch.randn(256, 320).bfloat16(), correlated_moments(320)

    def cost(values):
        error = values - weight
        return (error @ moments * error).sum().item()

    ours, units = values_of(*rounded(weight, rounding_table(moments)))
    assert cost(ours) < 1.1 * cost(textbook_gptq(weight, moments, units))
    assert cost(ours) < cost(values_of(*rounded(weight, None))[0]) / 4


@pytest.mark.parametrize("rank", [64, 128, 256])
@pytest.mark.parametrize(
    "recipe", ["nvfp4", "nvfp4,rule=max", "nvfp4,rule=four_over_six", "nvfp4,weight_outer=row"]
)
def test_every_back_end_gives_the_same_bytes(target, recipe, rank):
    table, weight = rounding_table(correlated_moments(528), rank), target.awkward(39, 528)
    weight[7] = 0
    for shaped in (weight, weight.view(3, 13, 528)):
        found = rounded(shaped, table.to(target.device), recipe, target.name)
        wanted = rounded(shaped.cpu(), table, recipe, "reference")
        for part, *pair in zip(["codes", "scales", "multipliers"], found, wanted, strict=True):
            assert_same(part, *pair)


def test_a_table_of_another_shape_is_refused():
    weight = torch.ones(4, 32).bfloat16()
    for shape in [(48, 272), (32, 100), (32, 1040)]:
        with pytest.raises(ValueError, match="rounding"):
            rounded(weight, torch.zeros(shape).bfloat16())


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_tables_lower_the_kl_and_travel_with_the_model(tiny_folder, device, family, tmp_path):
    model = minite.Model.from_pretrained(tiny_folder(family), "w4a16", device)
    wanted = model.with_recipe("bf16").logits(*TEXT)
    before = divergence(wanted, model.logits(*TEXT))
    fit_rounding(model, TEXT)
    assert divergence(wanted, model.logits(*TEXT)) < before / 2

    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + torch.randn_like(parameter) / 100)
    model.save_pretrained(tmp_path / "saved")
    minite.export(tmp_path / "saved", tmp_path / "export", recipe="w4a16")
    assert not minite.verify(tmp_path / "export", tmp_path / "saved").faults
    others = [
        model.with_recipe("w4a16"),
        minite.Model.from_pretrained(tmp_path / "saved", "w4a16", device, masters=False),
        minite.Model.from_pretrained(tmp_path / "export", device=device),
    ]
    for other in others:
        assert all(map(torch.equal, other.logits(*TEXT), model.logits(*TEXT)))


def test_damaged_and_foreign_tables_are_named(tiny_folder, tmp_path):
    model = minite.Model.from_pretrained(tiny_folder())
    with pytest.raises(minite.InputError, match="fits no weight"):
        model.rounding = {"model.layers.9.mlp.down_proj.weight": torch.zeros(272, 272)}
    model.save_pretrained(tmp_path)
    (tmp_path / "rounding.tables").write_bytes(b"cut")
    with pytest.raises(minite.InputError, match=r"rounding\.tables is damaged"):
        minite.Model.from_pretrained(tmp_path)
