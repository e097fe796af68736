"""The study's units of work. Each runs in a worker, and is skipped if its result is on disk."""

import json
import re
import shutil
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from minite import Model, Recipe, demo
from minite.data.prompts import load_tokenizer
from minite.evaluation.tasks import Problems, Sampling
from minite.model.files import find_folder, read_config
from minite.ptq.corpus import own_answers
from minite.ptq.sensitivity import Sensitivity, within_budget
from minite.ptq.warm_up import warm_up
from minite.rewards import Reward
from minite.runs.folder import RunFolder
from minite.support.atomic import replacing
from minite.training.config import TrainConfig
from minite.training.loop import train
from study import sums
from study.settings import SUMS, Arm, Setting, Start

TUNING_SEED = 1000
SPARED_FLOPS = 0.1

Result = dict[str, Any]


@dataclass(frozen=True)
class Study:
    setting: Setting
    folder: Path
    device: str

    def write_data(self) -> None:
        if self.setting == SUMS:
            splits = sums.splits()
        else:
            problems = demo.arithmetic_problems()
            splits = {"test": problems[: demo.HELD_OUT], "train": problems[demo.HELD_OUT :]}
        (self.folder / "results").mkdir(parents=True, exist_ok=True)
        for name, rows in splits.items():
            self._data(name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def base(self, model: str) -> Path:
        """The pretrained model."""
        if self.setting != SUMS:
            return find_folder(self._config().model.path)
        folder = self.folder / "models" / model
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            with replacing(folder) as draft:
                sums.pretrain(sums.MODELS[model], draft, self.device)
        return folder

    def start(self, start: Start) -> Result:
        """Applies the levers. Gives the model's folder within the study, and its recipe."""
        if not (start.smooth or start.spare or start.distill):
            return {"model": None, "recipe": start.recipe}
        levers = [name for name in ("smooth", "spare", "distill") if getattr(start, name)]
        name = _slug("start", start.model, start.recipe, *levers)
        return self._remembered(name, lambda: self._apply_levers(start, f"models/{name}"))

    def untrained(self, model: str) -> Result:
        def work() -> Result:
            return {"model": model, "scores": self._scores(self.base(model), Recipe())}

        return self._remembered(_slug("untrained", model), work)

    def run(self, arm: Arm, kind: str, lr: float, seed: int) -> Result:
        """`kind` is tuning, final or long."""
        name = _slug(kind, arm.name, f"{lr:g}", str(seed))
        about = {"arm": arm.name, "kind": kind, "lr": lr, "seed": seed}
        return self._remembered(name, lambda: about | self._train(name, arm, kind, lr, seed))

    def _apply_levers(self, start: Start, out: str) -> Result:
        data, options = self._config().data, self.setting.warm_up
        source, recipe = self.base(start.model), Recipe.resolve(start.recipe)
        options = replace(options, smoothing=options.smoothing if start.smooth else None)

        def prepare(steps: int) -> dict[str, float]:
            chosen = replace(options, steps=steps)
            target = self.folder / out
            return warm_up(source, target, data, recipe, chosen, self.device, overwrite=True)

        figures = prepare(0)
        if start.spare:
            exact = Model.from_pretrained(self.folder / out, "bf16", self.device)
            text = next(own_answers(exact, data, 8, options.max_new_tokens, at_once=8))
            study = Sensitivity(exact, recipe, "bf16", text)
            gemms = [study.measure(pattern) for pattern in study.patterns]
            recipe = study.sparing(within_budget(gemms, SPARED_FLOPS))
        after = prepare(options.steps * start.distill)["kl_after"]
        return {"model": out, "recipe": str(recipe), **figures, "kl_after": after}

    def _train(self, name: str, arm: Arm, kind: str, lr: float, seed: int) -> Result:
        start, out = self.start(arm.start), self.folder / "runs" / name
        model = self.folder / start["model"] if start["model"] else self.base(arm.start.model)
        changes = [f"model.path={model}", f"out={out}", f"optim.lr={lr}", f"seed={seed}"]
        changes += [f"loss.correction={arm.correction}"]
        changes += [f"steps={self.setting.long_steps}", "rollout.prompts=4"] * (kind == "long")
        config = replace(self._config(*changes), recipe=start["recipe"])
        config = replace(config, rollout=replace(config.rollout, recipe=arm.sampler))

        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        with (out / "log.txt").open("w") as log, redirect_stderr(log):
            train(config)
        lines, trained = list(RunFolder(out).read("metrics")), out / "model"
        recipe = Recipe.resolve(start["recipe"])
        if kind == "tuning":
            scores = self._score(trained, "tuning", {"own": Recipe.resolve(arm.sampler or recipe)})
        else:
            # Arms that have no zero-gap W4A4 recipe of their own are served by the default one.
            is_own = recipe.activations == "nvfp4" and recipe.zero_gap
            scores = self._scores(trained, recipe if is_own else Recipe())
        shutil.rmtree(out)
        return {
            "scores": scores,
            "rewards": [round(line["reward"], 4) for line in lines],
            "gap_mean_abs": fmean(line["gap_mean_abs"] for line in lines),
            "gap_max_abs": max(line["gap_max_abs"] for line in lines),
            "codes_changed": fmean(line.get("codes_changed", 0) for line in lines),
        }

    def _scores(self, model: Path, w4a4: Recipe) -> dict[str, float]:
        served = {"W4A4": w4a4, "W4A16": w4a4.everywhere(activations="bf16")}
        return self._score(model, "test", served | {"BF16": Recipe.named("bf16")})

    def _score(self, folder: Path, split: str, recipes: dict[str, Recipe]) -> dict[str, float]:
        config, tokenizer = self._config(), load_tokenizer(folder)
        data = replace(config.data, path=str(self._data(split)))
        sampling = Sampling(1, config.rollout.max_new_tokens, self.setting.temperature)
        with Reward(config.reward) as reward:
            positions = read_config(folder).max_positions
            problems = Problems(data, None, tokenizer, positions, sampling, reward)
            models = (
                (name, Model.from_pretrained(folder, recipe, self.device, masters=False))
                for name, recipe in recipes.items()
            )
            return {name: problems.score(model)["accuracy"] for name, model in models}

    def _config(self, *changes: str) -> TrainConfig:
        quiet = ["keep_checkpoints=0", "log.tensorboard=false", "log.samples=0"]
        own = [f"data.path={self._data('train')}", f"device={self.device}", *quiet]
        return TrainConfig.load(None, ["model.path=none", *self.setting.train, *own, *changes])

    def _data(self, split: str) -> Path:
        return self.folder / f"{split}.jsonl"

    def _remembered(self, name: str, work: Callable[[], Result]) -> Result:
        file = self.folder / "results" / f"{name}.json"
        if not file.exists():
            result = work()
            with replacing(file) as draft:
                draft.write_text(json.dumps(result) + "\n")
            print(name, result.get("scores", result), flush=True)
        return json.loads(file.read_text())


def _slug(*parts: str) -> str:
    return re.sub(r"[^\w.]+", "-", "-".join(parts))
