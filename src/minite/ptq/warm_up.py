"""`minite distill`: smooths a model and distils it from its BF16 self, as a start for RL."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from minite.checkpoint.export import check_target
from minite.data.examples import DataOptions
from minite.model import Model
from minite.model.divergence import divergence, logits_of
from minite.ptq.corpus import own_answers
from minite.ptq.distillation import distill
from minite.ptq.smoothing import smooth
from minite.quant.recipe import Recipe
from minite.support.atomic import replacing
from minite.support.errors import InputError


@dataclass(frozen=True)
class WarmUp:
    steps: int = 100
    lr: float = 2e-5
    prompts: int = 16
    max_new_tokens: int = 256
    smoothing: float | None = 0.4
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.lr < math.inf:
            raise InputError(f"the learning rate must be positive, got {self.lr}")
        if self.smoothing is not None and not 0 <= self.smoothing <= 1:
            raise InputError(f"the smoothing strength must be from 0 to 1, got {self.smoothing}")


def warm_up(
    folder: Path,
    out: Path,
    data: DataOptions,
    recipe: Recipe,
    options: WarmUp,
    device: str,
    *,
    overwrite: bool = False,
    report: Callable[[int, float], object] = lambda step, kl: None,
) -> dict[str, float]:
    """Writes the new model to `out`. Returns its KL before and after, on answers not trained on."""
    if recipe.weights == "bf16" and not recipe.overrides:
        raise InputError(f"the recipe {recipe} quantises nothing, so there is nothing to distil")
    check_target(out, folder, overwrite)
    teacher = Model.from_pretrained(folder, "bf16", device, masters=True)
    batches = own_answers(teacher, data, options.prompts, options.max_new_tokens, options.seed)
    held_out, sample = next(batches), next(batches)
    student = Model.from_pretrained(folder, recipe, device)

    def measure() -> float:
        return divergence(logits_of(teacher, held_out), logits_of(student, held_out))

    def calibrate() -> None:
        if student.needs_calibration or student.input_amax:
            student.calibrate(sample.sequences())

    calibrate()
    before = measure()
    if options.smoothing is not None:
        smooth(student, sample, options.smoothing)
        calibrate()
    for step, kl in enumerate(distill(student, teacher, batches, options.steps, options.lr), 1):
        report(step, kl)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out.resolve()) as draft:
        student.save_pretrained(draft)
    return {"kl_before": before, "kl_after": measure()}
