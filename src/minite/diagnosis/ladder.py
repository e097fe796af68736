"""The gap under one cause of mismatch at a time."""

import functools
from collections.abc import Iterator
from typing import Any

from minite.diagnosis.transformers_learner import TransformersLearner
from minite.model import Model
from minite.quant.recipe import Recipe
from minite.rollout.batches import Rollout
from minite.rollout.workload import Workload
from minite.support.errors import InputError


def climb(model: Model, workload: Workload) -> Iterator[dict[str, Any]]:
    """A row for each rung. The model's recipe is the aligned one that the others depart from."""
    base = model.recipe
    if base.activations != "nvfp4" or base.activation_outer != "row" or base.kv_cache != "bf16":
        raise InputError(f"the ladder starts from a W4A4 recipe such as nvfp4, not from {base}")
    bf16 = Recipe.named("bf16")

    def under(recipe: Recipe) -> Model:
        return model if recipe == base else workload.calibrated(model.with_recipe(recipe))

    @functools.cache
    def answers(recipe: Recipe) -> list[Rollout]:
        return workload.sample(under(recipe))

    def row(name: str, learner: Any, label: str, sampler: Recipe) -> dict[str, Any]:
        figures = workload.measure(answers(sampler), learner)
        return {"name": name, "learner": label, "sampler": str(sampler), **figures}

    outside = TransformersLearner.load(model.folder, model.device)
    for name, recipe in {
        "BF16": bf16,
        "W4A16": base.replace(activations="bf16"),
        "W4A8": base.replace(activations="fp8"),
        "W4A4": base,
    }.items():
        yield row(f"{name}, other kernels", outside.convert(recipe), "transformers", recipe)
    del outside

    tensor_wide = base.replace(activation_outer="tensor")
    for name, (learner, sampler) in {
        "tensor-wide activation scale": (tensor_wide, tensor_wide),
        "FP8 cache in the sampler alone": (base, base.replace(kv_cache="fp8")),
        "NVFP4 sampler, BF16 learner": (bf16, base),
        "static scales in the sampler": (base, base.replace(activation_outer="static")),
        "all aligned": (base, base),
    }.items():
        yield row(name, under(learner), str(learner), sampler)
