"""The warm start: a model that is close to its BF16 self under a recipe, as a start for RL.

`minite distill` makes one alone, and `minite train warm_start.steps=N` inside a run.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from minite._native import resolve_device
from minite.checkpoint.export import check_target
from minite.data.examples import DataOptions
from minite.distributed.launch import model_class
from minite.distributed.ranks import Ranks
from minite.model import Model
from minite.model.divergence import Text, divergence, logits_of
from minite.model.lora import LoraLike
from minite.model.store import plan
from minite.optim import OptimOptions
from minite.ptq.corpus import Corpus
from minite.ptq.distillation import Distiller
from minite.ptq.rounding import fit_rounding
from minite.ptq.smoothing import smooth
from minite.ptq.sparing import check_fallback, spare
from minite.quant.recipe import Recipe, check_backward
from minite.runs.checkpoints import Saved, numbered
from minite.runs.model_state import load_model_state, load_moments, moments_of, save_model_state
from minite.runs.shared_folder import replacing_together
from minite.support.atomic import discard
from minite.support.clock import timed
from minite.support.errors import InputError
from minite.support.options import section, setting

RECIPE_FILE = "recipe.json"
"""In the new model's folder: the recipe that it is made for, with the spared layers."""

# Batches of the corpus: one to measure on, two to survey, and the rest to learn from.
_FIRST_STEP_BATCH = 3
_SAMPLED_AT_ONCE = {"cpu": 64, "cuda": 2048}

Report = Callable[[int, float], object]
"""Takes each step's number and KL. If it raises KeyboardInterrupt, the steps so far are saved."""


@section("warm_start")
class WarmUp:
    steps: int = setting(100, "Distillation steps", ge=0)
    lr: float = setting(2e-5, "Their highest rate", gt=0, lt=math.inf)
    prompts: int = setting(16, "Answers in each", ge=1, le=2**16)
    max_new_tokens: int = setting(256, "The longest of those answers", ge=1)
    smoothing: float | None = setting(0.4, "Strength of smoothing. Null is off", ge=0, le=1)
    seed: int = setting(0, "For the prompts' order and the answers", ge=0, le=2**32 - 1)
    rounding: bool = setting(True, "Round weights for the error in their layer's output")
    spare: float = setting(0.0, "The share of the linear layers' FLOPs to spare", ge=0, le=1)
    fallback: str = setting(
        "bf16",
        "The precision of spared layers: `bf16`, `w8a8`, or `fp8` for their activations alone",
    )
    save_every: int = setting(250, "Steps between checkpoints. 0 is never", ge=0)

    def __post_init__(self) -> None:
        check_fallback(self.fallback)


@dataclass
class WarmStart:
    """All of `ranks` run it together.

    Attributes:
        checkpoints: a folder from which to go on after a stop.
        lora: distil into adapters, which are merged into the model that is written.
        optim: the run's, for where and how AdamW's moments are kept.
        times: seconds by phase.
    """

    options: WarmUp
    ranks: Ranks
    micro_batch_tokens: int = 2048
    recompute: bool = False
    checkpoints: Path | None = None
    report: Report = field(default=lambda step, kl: None)
    lora: LoraLike = None
    optim: OptimOptions | None = None
    times: dict[str, float] = field(default_factory=dict, init=False)

    def run(self, source: Path, out: Path, data: DataOptions, recipe: Recipe) -> dict[str, float]:
        """Writes the model to `out`. Returns its KL before and after, on unseen answers."""
        options, ranks = self.options, self.ranks
        check_quantises(recipe)
        teacher = Model.from_pretrained(source, "bf16", ranks.device, masters=False)
        # The student may have another backward mode, and RL must not be the first to refuse this.
        for slot in filter(lambda slot: slot.policy, chain(*plan(teacher.config, recipe))):
            for name in slot.shapes:
                check_backward(name, slot.policy, ".experts." in name, ranks.device)
        corpus = Corpus(teacher, data, options.max_new_tokens, options.seed)
        student = model_class(ranks, self.lora).from_pretrained(
            source, student_recipe(recipe), ranks.device, masters=True, lora=self.lora
        )
        student.merge_adapters()  # Smoothing scales the base alone.
        first = corpus.at(list(range(_FIRST_STEP_BATCH * options.prompts)))
        held_out = Text(*(part[: options.prompts] for part in first))
        sample = Text(*(part[options.prompts :] for part in first))

        def measure() -> float:
            return divergence(logits_of(teacher, held_out), logits_of(student, held_out))

        _calibrate(student, sample)
        before = measure()
        distiller = Distiller(
            student, teacher, options.steps, options.lr, ranks, self.micro_batch_tokens, self.optim
        )
        with timed(self.times, "prepare", ranks.device):
            if not self._restore(student, distiller):
                self._prepare(student, sample)
        student.recompute = self.recompute
        with timed(self.times, "distil", ranks.device):
            self._distil(student, distiller, corpus)
        del distiller  # Saving needs the memory of its optimiser.
        self._write(student, student.recipe.replace(backward=recipe.backward), out)
        return {"kl_before": before, "kl_after": measure()}

    def drop_checkpoints(self) -> None:
        if self.checkpoints and self.checkpoints.exists():
            discard(self.checkpoints)

    def _prepare(self, student: Model, text: Text) -> None:
        options, ranks = self.options, self.ranks
        if options.smoothing is not None:
            smooth(student, text, options.smoothing, ranks)
            _calibrate(student, text)
        if options.spare:
            student.recipe = spare(student, text, options.spare, options.fallback, ranks)
            student.sync()
            _calibrate(student, text)
        if options.rounding:
            fit_rounding(student, text, ranks)

    def _distil(self, student: Model, distiller: Distiller, corpus: Corpus) -> None:
        options, done = self.options, distiller.optimizer.num_updates
        numbers = range(_FIRST_STEP_BATCH + done, _FIRST_STEP_BATCH + options.steps)
        at_once = _SAMPLED_AT_ONCE[student.device.type]
        batches = corpus.batches(numbers, options.prompts, at_once, self.ranks)
        for step, text in enumerate(batches, done + 1):
            kl = distiller.step(text)
            try:
                self.report(step, kl)
            except KeyboardInterrupt:
                self._save(student, distiller)
                raise
            if options.save_every and step % options.save_every == 0 and step < options.steps:
                self._save(student, distiller)

    def _save(self, student: Model, distiller: Distiller) -> None:
        if self.checkpoints is None:
            return
        step, ranks = distiller.optimizer.num_updates, self.ranks
        values = {"step": step, "recipe": student.recipe.to_dict(), "scales": student.input_amax}
        moments = moments_of(student, distiller.optimizer, ranks)
        save_model_state(self.checkpoints / f"step-{step:06d}", student, moments, values, ranks)
        for old in numbered(self.checkpoints)[:-1] if ranks.leads else []:
            discard(old)

    def _restore(self, student: Model, distiller: Distiller) -> bool:
        if not (found := self.checkpoints and numbered(self.checkpoints)):
            return False
        saved, ranks = Saved(found[-1]), self.ranks
        saved.verify(ranks)
        distiller.optimizer.num_updates = saved.values["step"]
        student.recipe = saved.values["recipe"]
        load_model_state(saved, student, {}, ranks)
        load_moments(saved, student, distiller.optimizer, ranks)
        student.sync()
        student.input_amax = saved.values["scales"]
        return True

    def _write(self, student: Model, recipe: Recipe, out: Path) -> None:
        with replacing_together(out.resolve(), self.ranks) as draft:
            if self.ranks.leads or not student.lora:  # Shards are saved together.
                student.save_pretrained(draft)
            if self.ranks.leads:
                (draft / RECIPE_FILE).write_text(json.dumps(recipe.to_dict(), indent=2))


def warm_up(
    folder: Path,
    out: Path,
    data: DataOptions,
    recipe: Recipe,
    options: WarmUp,
    device: str,
    *,
    overwrite: bool = False,
    report: Report = lambda step, kl: None,
) -> dict[str, float]:
    """`WarmStart.run` in one process, for a folder that the user names."""
    check_target(out, folder, overwrite)
    ranks = Ranks(resolve_device(device))
    tokens = 8192 if ranks.device.type == "cuda" else 2048
    return WarmStart(options, ranks, tokens, report=report).run(folder, out, data, recipe)


def student_recipe(recipe: Recipe) -> Recipe:
    """These modes' copy of the weights would not fit beside the teacher on a card that fits RL."""
    return recipe.replace(backward="bf16") if recipe.backward in ("dequantized", "fp8") else recipe


def check_quantises(recipe: Recipe) -> None:
    if recipe.weights == "bf16" and not recipe.overrides:
        raise InputError(f"the recipe {recipe} quantises nothing, so there is nothing to distil")


def _calibrate(model: Model, text: Text) -> None:
    if model.needs_calibration or model.input_amax:
        model.calibrate(text.sequences())
