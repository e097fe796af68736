"""The one routine that quantises weights: whole, in pieces, and as the store runs it."""

import pytest
import torch

import minite
from minite._native.formats import quantize_weight, shared_amax

RECIPES = ["nvfp4", "nvfp4,rule=max,weight_block=2d", "nvfp4,weight_outer=row"]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(48, 32), (3, 16, 32)])
def test_each_matrix_is_quantised_by_the_policy(device, recipe, shape):
    policy = minite.Recipe.resolve(recipe).policy_for("")
    weight = (torch.randn(shape) * torch.rand(*shape[:-1], 1)).bfloat16().to(device)
    made = quantize_weight(weight, policy)
    fields = [policy[key] for key in ("weight_outer", "weight_block", "rule")]
    each = [minite.quantize(matrix, *fields) for matrix in weight.view(-1, *shape[-2:])]
    assert torch.equal(made.codes.flatten(0, -2), torch.cat([one.codes for one in each]))
    assert torch.equal(made.multipliers.flatten(), torch.cat([one.multiplier for one in each]))


@pytest.mark.parametrize("recipe", RECIPES)
def test_pieces_with_an_agreed_amax_equal_the_whole(device, recipe):
    policy = minite.Recipe.resolve(recipe).policy_for("")
    masters = torch.randn(48, 32, device=device)
    pieces = masters.split([16, 0, 32])
    amax = shared_amax(pieces, policy)
    assert (amax is None) == ("row" in recipe)
    parts = [quantize_weight(piece.bfloat16(), policy, amax=amax) for piece in pieces]
    whole = quantize_weight(masters.bfloat16(), policy)
    assert torch.equal(torch.cat([part.codes for part in parts]), whole.codes)
    assert torch.equal(torch.cat([part.block_scales for part in parts]), whole.block_scales)
