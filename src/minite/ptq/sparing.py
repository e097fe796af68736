"""Takes the GEMMs that cost the most KL for their FLOPs out of 4 bits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from minite.distributed.ranks import Ranks
from minite.model import Model, ModelConfig, parameter_shapes
from minite.model.divergence import Text
from minite.model.layouts import fused_groups, is_linear, layer_of
from minite.ptq.survey import gemm_inputs, of_all_ranks
from minite.quant.recipe import Recipe
from minite.quant.tensors import quantize
from minite.support.errors import InputError, suggest

FALLBACKS = {
    "bf16": {"weights": "bf16"},
    "fp8": {"activations": "fp8"},
    "w8a8": {"weights": "fp8", "activations": "fp8"},
}


@dataclass(frozen=True)
class Gemm:
    pattern: str
    """Matches the layers that run as this GEMM, and no others."""
    flops_share: float
    kl: float
    """To BF16, with this GEMM alone quantised."""
    gain: float
    """How much of that the fallback takes away."""


class Candidate(NamedTuple):
    """What can be spared as one: a GEMM, or both of a layer's experts, as engines join them."""

    weights: list[str]
    """The first parameter of each GEMM."""
    flops_share: float


def spare(
    model: Model, text: Text, flops_share: float, fallback: str, ranks: Ranks | None = None
) -> Recipe:
    """The model's recipe, with at most this share of the linear layers' FLOPs in the fallback.

    It ranks by what rounding the activations costs. The weights' part goes with it.
    """
    ranks = ranks or Ranks(model.device)
    own: dict[str, Tensor] = {}
    for weight, values, gradients in gemm_inputs(model, text, ranks):
        if (policy := model.recipe.policy_for(layer_of(weight)))["weights"] == "nvfp4":
            errors = quantize(values, rule=policy["rule"]).dequantize() - values
            own[weight] = own.get(weight, 0) + (errors * gradients).square().sum() / 2
    costs, tokens = of_all_ranks(own, ranks), sum(map(len, text.responses))
    gemms = []
    for pattern, (weights, share) in candidates(model.config).items():
        kl = sum(float(costs.get(weight, 0)) for weight in weights) / tokens
        gemms.append(Gemm(pattern, share, kl, kl))
    return sparing(model.recipe, within_budget(gemms, flops_share), fallback)


def sparing(recipe: Recipe, gemms: Sequence[Gemm], fallback: str) -> Recipe:
    patterns = [gemm.pattern for gemm in gemms]
    if fallback == "bf16":
        return recipe.replace(keep_bf16=(*recipe.keep_bf16, *patterns))
    changes = {p: {**recipe.overrides.get(p, {}), **FALLBACKS[fallback]} for p in patterns}
    return recipe.replace(overrides={**recipe.overrides, **changes})


def check_fallback(fallback: str) -> None:
    if fallback not in FALLBACKS:
        raise InputError(f"unknown fallback '{fallback}'. {suggest(fallback, FALLBACKS)}")


def within_budget(gemms: Sequence[Gemm], flops_share: float) -> list[Gemm]:
    chosen: list[Gemm] = []
    for gemm in sorted(gemms, key=lambda gemm: -gemm.gain / gemm.flops_share):
        if gemm.gain > 0 and gemm.flops_share + sum(g.flops_share for g in chosen) <= flops_share:
            chosen.append(gemm)
    return chosen


def candidates(config: ModelConfig) -> dict[str, Candidate]:
    """By the pattern that matches them."""
    shapes = parameter_shapes(config)
    weights: dict[str, list[str]] = {}
    flops = Counter[str]()
    for group in fused_groups(filter(is_linear, shapes)):
        pattern = layer_of(group[0]).removeprefix("model.").replace(".q_proj", ".[qkv]_proj")
        pattern = pattern.replace(".gate_proj", ".[gu]*_proj")
        pattern = pattern.rpartition(".")[0] if ".experts." in pattern else pattern
        weights.setdefault(pattern, []).append(group[0])
        for *experts, rows, columns in (shapes[name] for name in group):
            flops[pattern] += rows * columns * (config.top_k if experts else 1)
    return {
        pattern: Candidate(weights[pattern], flops[pattern] / flops.total()) for pattern in flops
    }
