"""`minite eval --errors`: quantisation error, conversion error and mismatch, each on its own."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from minite.checkpoint.export import export
from minite.evaluation.scores import accuracies, calibration_prompts, load_for
from minite.evaluation.tasks import EvalSet
from minite.model import Model
from minite.model.divergence import Text, divergence, logits_of
from minite.model.reader import ModelReader
from minite.quant.recipe import Recipe
from minite.rollout.workload import Workload
from minite.support.errors import InputError

_KL_ITEMS = 32
_GAP_PROMPTS = 16
_GAP_TOKENS = 32


def error_table(
    folder: Path, recipe: Recipe, sets: Sequence[EvalSet], exported: Path | None, device: str
) -> list[dict[str, Any]]:
    """One row for each way to run the model in `folder`. Without `exported` it makes an export.

    Each row's `error` is its change in accuracy from the row that it is compared with: online
    NVFP4 from BF16, and each export from online NVFP4. Without an accuracy it is in mean reward.
    `kl` is from that same row. `mismatch` is the mean |gap| when the row samples and the training
    recipe scores.
    """
    if ModelReader(folder).layout or recipe.weights == "bf16":
        raise InputError("--errors takes a BF16 model or a run, and a recipe that quantises")
    if exported is not None and not ModelReader(exported).layout:
        raise InputError(f"{exported} is not an NVFP4 checkpoint")
    with tempfile.TemporaryDirectory(prefix="minite-export-") as scratch:
        if exported is None:
            exported = Path(scratch) / "export"
            static = recipe.everywhere(activation_outer="static")
            scales = load_for(sets, folder, static, device).input_amax
            export(folder, exported, "compressed-tensors", recipe, input_amax=scales, device=device)
        return list(_rows(folder, recipe, sets, exported, device))


def _rows(
    folder: Path, recipe: Recipe, sets: Sequence[EvalSet], exported: Path, device: str
) -> Iterator[dict[str, Any]]:
    exact, online = (load_for(sets, folder, r, device) for r in ("bf16", recipe))
    texts = [one.text(exact, max(1, _KL_ITEMS // len(sets))) for one in sets]
    text = Text([p for t in texts for p in t.prompts], [r for t in texts for r in t.responses])
    workload = Workload(calibration_prompts(sets)[:_GAP_PROMPTS], max_new_tokens=_GAP_TOKENS)
    baselines: dict[Model, dict[str, Any]] = {}

    def row(name: str, kind: str | None, model: Model, before: Model) -> dict[str, Any]:
        scores = accuracies(model, sets)
        if model in (exact, online):
            baselines[model] = scores
        kl = 0.0 if model is before else divergence(logits_of(before, text), logits_of(model, text))
        gap = workload.measure(model, exact if model is exact else online)
        key = "accuracy" if "accuracy" in scores and "accuracy" in baselines[before] else "reward"
        figures = {"error": scores[key] - baselines[before][key], "kl": kl}
        return {"name": name, "kind": kind, **scores, **figures, "mismatch": gap["mean_abs"]}

    load_export = partial(load_for, sets, exported, device=device)
    yield row("BF16", None, exact, exact)
    yield row(
        "online FP8" if recipe.weights == "fp8" else "online NVFP4", "quantisation", online, exact
    )
    yield row("export, training recipe", "conversion", load_export(recipe), online)
    served = load_export(None)
    weights_only = served.recipe.everywhere(activations="bf16")
    if served.recipe.activations == "nvfp4":
        yield row("export, W4A4 static", "conversion", served, online)
    del served
    if weights_only.weights == "nvfp4":
        yield row("export, W4A16", "conversion", load_export(weights_only), online)
