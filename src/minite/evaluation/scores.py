"""Scores a model on several sets."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from minite.evaluation.intervals import interval_of_mean
from minite.evaluation.tasks import EvalSet
from minite.model import Model
from minite.model.divergence import divergence, logits_of
from minite.quant.recipe import RecipeLike

_CALIBRATION_PROMPTS = 64


def load_for(
    sets: Sequence[EvalSet], folder: Path, recipe: RecipeLike | None, device: str
) -> Model:
    return load_calibrated(folder, recipe, device, calibration_prompts(sets), limit=None)


def load_calibrated(
    folder: Path,
    recipe: RecipeLike | None,
    device: str,
    prompts: Sequence[Sequence[int]],
    limit: int | None = _CALIBRATION_PROMPTS,
) -> Model:
    """A model without masters. Static scales that it lacks come from the first prompts."""
    model = Model.from_pretrained(folder, recipe, device, masters=False)
    if model.needs_calibration:
        model.calibrate(prompts[:limit])
    return model


def calibration_prompts(sets: Sequence[EvalSet]) -> list[Sequence[int]]:
    return [prompt for one in sets for prompt in one.prompts[:_CALIBRATION_PROMPTS]]


def accuracies(model: Model, sets: Sequence[EvalSet]) -> dict[str, Any]:
    """Each set's scores under `sets`, and beside them the mean, in which each set counts alike."""
    rows = [{"name": one.name, **one.score(model)} for one in sets]
    means: dict[str, Any] = {}
    for key, interval in (("reward", "reward_interval"), ("accuracy", "interval")):
        if all(key in row for row in rows):
            values = [row[key] for row in rows]
            means[key] = fmean(values)
            means[interval] = interval_of_mean(values, [row[interval] for row in rows])
    means.setdefault("interval", means.get("reward_interval"))
    return _with_mean(rows, **means)


def divergences(model: Model, reference: Model, sets: Sequence[EvalSet]) -> dict[str, Any]:
    rows: list[dict[str, Any]] = []
    for one in sets:
        text = one.text(reference)
        kl = divergence(logits_of(reference, text), logits_of(model, text))
        tokens = sum(map(len, text.responses))
        rows.append({"name": one.name, "kl": kl, "n": len(text.prompts), "tokens": tokens})
    return _with_mean(rows, kl=fmean(row["kl"] for row in rows))


def _with_mean(rows: list[dict[str, Any]], **means: Any) -> dict[str, Any]:
    overall = rows[0] if len(rows) == 1 else means | {"n": sum(row["n"] for row in rows)}
    return {key: value for key, value in overall.items() if key != "name"} | {"sets": rows}
