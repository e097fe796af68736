"""Short checks that a recipe gives the right values on this machine, and the gap it promises."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minite._native import formats, gemm, recipes
from minite.engine.sampler import Sampler
from minite.model import Model
from minite.quant.recipe import Recipe

# Two right sums of the same products differ by a rounding to BF16 at most.
VALUE_TOLERANCE = 2.0**-8

# One prompt ends just short of a cache page and one of a softmax chunk, so that decoding crosses.
_PROMPT_LENGTHS = (3, 61, 253)
_NEW_TOKENS = 6


@dataclass(frozen=True)
class RecipeCheck:
    recipe: str
    backend: str
    units: str
    value_error: float
    """Relative RMS difference from the `reference` back end, in one linear layer."""
    gap: float
    """The largest, between cached decoding and the learner's forward pass of a small model."""
    zero_gap: bool
    """Whether the recipe promises it."""

    @property
    def passed(self) -> bool:
        return self.value_error <= VALUE_TOLERANCE and (self.gap == 0 or not self.zero_gap)


def check_recipe(recipe: Recipe, device: torch.device) -> RecipeCheck:
    """Raises ValueError if the recipe cannot run on the device."""
    fields = {name: getattr(recipe, name) for name in ("weights", "activations", "rule", "backend")}
    backend, units = recipes.placement(fields, device)
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 400, generator=generator).bfloat16() for rows in (33, 130))
    expected = _linear(x, weight, fields | {"backend": "reference"})
    actual = _linear(x.to(device), weight.to(device), fields)
    error = float((actual - expected).norm() / expected.norm())
    return RecipeCheck(str(recipe), backend, units, error, _gap(recipe, device), recipe.zero_gap)


def _linear(x: Tensor, weight: Tensor, fields: dict[str, str]) -> Tensor:
    multipliers = None
    if fields["weights"] == "nvfp4":
        codes, scales, multipliers = formats.quantize(
            weight,
            outer="row",
            block="1d",
            rule=fields["rule"],
            amax=None,
            backend=fields["backend"],
        )
        weight = gemm.pack_weight(codes, scales, fields)
    elif fields["weights"] == "fp8":
        codes, scales, multipliers, _ = formats.quantize_weight(weight, fields)
        weight = gemm.pack_weight(codes, scales, fields)
    operand = gemm.prepare(x, fields)
    return gemm.gemm(operand, weight, fields, multipliers=multipliers, k=x.shape[1]).double().cpu()


def _gap(recipe: Recipe, device: torch.device) -> float:
    # Patterns name the layers of the user's model, which the small one need not have.
    model = Model.from_config("tiny", recipe.replace(overrides={}, keep_bf16=()), device)
    prompts = [[(7 * i + length) % 512 for i in range(length)] for length in _PROMPT_LENGTHS]
    if recipe.activation_outer == "static" and recipe.activations != "bf16":
        model.calibrate(prompts)
    answers = Sampler(model).generate(prompts, max_new_tokens=_NEW_TOKENS, ignore_eos=True)
    learner = torch.cat(model.log_probs(prompts, [answer.tokens for answer in answers]))
    sampler = torch.cat([answer.log_probs for answer in answers])
    return float((learner.detach().cpu() - sampler).abs().max())
