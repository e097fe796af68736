"""Every setting of `minite train`. docs/training.md describes them."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from minite.data.examples import DataOptions
from minite.objective import LossOptions
from minite.optim import OptimOptions
from minite.quant.recipe import Recipe
from minite.support.errors import InputError
from minite.support.settings import load_settings


@dataclass(frozen=True)
class ModelOptions:
    path: str = ""
    recompute: bool = False


@dataclass(frozen=True)
class RolloutOptions:
    prompts: int = 16
    n: int = 8
    max_new_tokens: int = 512
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_tokens: list[int | str] = field(default_factory=list)
    recipe: dict[str, Any] | str | None = None
    replay_routing: bool = False
    dynamic_sampling: bool = False
    max_rounds: int = 10
    overlong_buffer: int = 0
    cache_tokens: int | None = None
    max_batch: int = 512


@dataclass(frozen=True)
class EvalOptions:
    path: str | None = None
    split: str | None = None
    every: int = 25
    limit: int | None = None
    n: int = 1
    temperature: float = 0.0


@dataclass(frozen=True)
class LogOptions:
    samples: int = 2
    tensorboard: bool = True
    wandb: str | None = None


@dataclass(frozen=True)
class TrainConfig:
    model: ModelOptions = field(default_factory=ModelOptions)
    data: DataOptions = field(default_factory=DataOptions)
    reward: str = "math"
    reward_time_limit: float | None = None
    recipe: dict[str, Any] | str = "nvfp4"
    device: str = "auto"
    steps: int = 100
    seed: int = 0
    out: str = "runs/train"
    save_every: int = 25
    keep_checkpoints: int = 2
    micro_batch_tokens: int = 8192
    updates_per_rollout: int = 1
    rollout: RolloutOptions = field(default_factory=RolloutOptions)
    optim: OptimOptions = field(default_factory=OptimOptions)
    loss: LossOptions = field(default_factory=LossOptions)
    kl_weight: float = 0.0
    eval: EvalOptions = field(default_factory=EvalOptions)
    log: LogOptions = field(default_factory=LogOptions)

    def __post_init__(self) -> None:
        for key in ("model.path", "data.path", "out"):
            if not attrgetter(key)(self):
                raise InputError(f"{key} is not set. Give it in the config file or as {key}=...")
        for key, (least, most) in self._ranges().items():
            value = attrgetter(key)(self)
            if value is not None and not (least <= value <= most and math.isfinite(value)):
                broken = f"at least {least}" if value < least else f"at most {most}"
                raise InputError(f"{key} must be {broken}, got {value}")

    @classmethod
    def load(cls, file: str | Path | None = None, overrides: Sequence[str] = ()) -> "TrainConfig":
        return load_settings(cls, file, overrides)

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "TrainConfig":
        """From a command line: an optional file, and then `key=value` overrides."""
        if words and ("=" not in words[0] or os.path.isfile(words[0])):
            return cls.load(words[0], words[1:])
        return cls.load(None, words)

    def recipes(self) -> tuple[Recipe, Recipe]:
        """The learner's and the sampler's. Changes that name no base apply to the learner's."""
        learner = Recipe.resolve(self.recipe)
        return learner, Recipe.resolve(self.rollout.recipe or {}, base=learner)

    def _ranges(self) -> dict[str, tuple[float, float]]:
        most = 2**31 - 1
        from_zero = "steps save_every keep_checkpoints kl_weight rollout.top_k eval.every "
        from_zero += "eval.temperature log.samples"
        from_one = "micro_batch_tokens rollout.prompts rollout.max_new_tokens rollout.max_rounds "
        from_one += "rollout.cache_tokens rollout.max_batch eval.limit eval.n"
        return {
            **dict.fromkeys(from_zero.split(), (0, most)),
            **dict.fromkeys(from_one.split(), (1, most)),
            "seed": (0, 2**32 - 1),
            "reward_time_limit": (0.01, 86400),
            # An answer's advantage is relative to the others of its group.
            "rollout.n": (2, most),
            "rollout.temperature": (0.001, 1000),
            "rollout.top_p": (1e-6, 1),
            "rollout.overlong_buffer": (0, self.rollout.max_new_tokens),
            "updates_per_rollout": (1, self.rollout.prompts * self.rollout.n),
        }
