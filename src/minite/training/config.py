"""Every setting of `minite train`, each with its line in the manual."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import SkipValidation

from minite.data.options import DataFile, DataOptions
from minite.model.lora import LoraOptions
from minite.objective import LossOptions
from minite.optim import OptimOptions
from minite.ptq.warm_up import WarmUp, check_quantises
from minite.quant.recipe import Recipe
from minite.rewards import RETRIES
from minite.support.errors import InputError
from minite.support.options import PathText, section, setting
from minite.support.settings import load_settings

MAX_GROUP = 1 << 16
MAX_ANSWERS = 1 << 20


@section("model")
class ModelOptions:
    path: PathText = setting("", "A Hugging Face name, a folder, a run or a checkpoint")
    recompute: bool = setting(
        False, "Gradient checkpointing: keep only each layer's input for the backward pass"
    )
    keep_attention: bool = setting(
        False, "With `recompute`: also keep attention's result, which is faster but takes memory"
    )


@section("rollout")
class RolloutOptions:
    prompts: int = setting(16, "Prompts in a step", ge=1, le=MAX_ANSWERS // 2)
    # An answer's advantage is relative to the others of its group.
    n: int = setting(8, "Answers to each prompt", ge=2, le=MAX_GROUP)
    max_new_tokens: int = setting(512, "Longest answer or episode, with what tools reply", ge=1)
    temperature: float = setting(1.0, "Applies to the log-probs of both sides", ge=0.001, le=1000)
    top_p: float = setting(1.0, "Limits the draw, and does not change log-probs", ge=1e-6, le=1)
    top_k: int = setting(0, "Limits the draw, and does not change log-probs. 0 is off", ge=0)
    stop_tokens: list[int | str] = setting(
        list, "Ids or strings that end an answer or a turn, besides the model's own"
    )
    recipe: SkipValidation[dict[str, Any] | str | None] = setting(
        None, "Another recipe for the sampler, or changes to the learner's, to study mismatch"
    )
    replay_routing: bool = setting(False, "The learner reuses the experts that the sampler chose")
    dynamic_sampling: bool = setting(
        False, "DAPO: drop groups with equal rewards, and sample more prompts"
    )
    max_rounds: int = setting(
        10, "Most rounds of dynamic sampling, after which the step trains on what it has", ge=1
    )
    overlong_buffer: int = setting(
        0, "DAPO: over this many last tokens, a penalty falls from 0 to -1", ge=0
    )
    cache_tokens: int | None = setting(
        None, "Size of the KV cache. By default what a step needs, within free memory", ge=1
    )
    max_batch: int = setting(512, "Most answers decoded at once", ge=1)
    environment: str | None = setting(None, "`file.py:Class` that the model plays episodes in")
    tools: str | list[str] = setting(list, "`file.py:function` that the model may call, or a list")
    max_turns: int | None = setting(
        None, "Most sampled turns of an episode. By default only its tokens limit it", ge=1
    )
    max_turn_tokens: int | None = setting(
        None, "Longest turn. One that is cut here is answered like any other", ge=1
    )
    tool_time_limit: float | None = setting(
        None, "Seconds for a call of a tool or an environment. By default 60", ge=0.01, le=86400
    )

    def __post_init__(self) -> None:
        has_episodes = self.environment or self.tools
        if self.max_turn_tokens and not has_episodes:
            raise InputError("rollout.max_turn_tokens needs rollout.environment or rollout.tools")
        if self.replay_routing and has_episodes:
            raise InputError("rollout.replay_routing does not work with episodes: unset it")
        _at_most("rollout.prompts times rollout.n", self.prompts * self.n, MAX_ANSWERS)
        _at_most("rollout.overlong_buffer", self.overlong_buffer, self.max_new_tokens)


@section("eval")
class EvalOptions:
    path: PathText | list[PathText | DataFile] | None = setting(
        None, "Validation prompts, or a list of named sets, read with the `data.*` settings"
    )
    split: str | None = setting(None, "The split of a data set from the hub. By default `test`")
    every: int = setting(
        25, "Steps between evaluations, besides one at the start and one at the end", ge=0
    )
    limit: int | None = setting(None, "Use only the first prompts of each set", ge=1)
    n: int = setting(1, "Answers to each prompt", ge=1, le=MAX_GROUP)
    temperature: float = setting(0.0, "Their temperature. 0 is greedy", ge=0)
    keep_best: str | None = setting(
        None, "Keep the checkpoint where this figure is highest, as `out/best`. `-length` is lowest"
    )

    def __post_init__(self) -> None:
        if any(isinstance(entry, DataFile) and entry.weight for entry in self.path or ()):
            raise InputError("eval.path: a validation set is used whole, so it takes no weight")

    def check_size(self, num_prompts: int) -> None:
        what = f"eval.n times the {num_prompts:,} validation prompts (see eval.limit)"
        _at_most(what, self.n * num_prompts, MAX_ANSWERS)


@section("log")
class LogOptions:
    samples: int = setting(2, "Answers kept each step for `minite report`", ge=0)
    tensorboard: bool = setting(True, "Write `out/tensorboard`")
    wandb: str | None = setting(None, "A Weights & Biases project to log to (`pip install wandb`)")


@section("warm_start")
class WarmStartOptions(WarmUp):
    steps: int = setting(0, "Distillation steps. Above 0, the run first prepares the model", ge=0)
    prompts: int = setting(32, "Answers in each", ge=1, le=MAX_GROUP)
    spare: float = setting(0.1, "The share of the linear layers' FLOPs to spare", ge=0, le=1)


@section("teacher")
class TeacherOptions:
    path: PathText | None = setting(None, "A model with the same tokenizer, to guide the answers")
    recipe: SkipValidation[dict[str, Any] | str] = setting("bf16", "The recipe that it runs in")
    weight: float = setting(1.0, "Weight of its term beside the policy loss", gt=0)


@section()
class TrainConfig:
    model: ModelOptions = setting(ModelOptions, "The model to train")
    data: DataOptions = setting(DataOptions, "The prompts")
    reward: str | list[str] = setting(
        "math", "`math`, `exact`, `file.py:function`, `package.module:function`, a list, or `none`"
    )
    reward_time_limit: float | None = setting(
        None, "Seconds for a check. By default 5 for `math`, else 60", ge=0.01, le=86400
    )
    # `Recipe.resolve` checks a recipe, and also takes a `Recipe` or a path from a program.
    recipe: SkipValidation[dict[str, Any] | str] = setting(
        "nvfp4", "A name, a YAML file or a mapping. `recipe.kv_cache=fp8` changes one field"
    )
    device: str = setting("auto", "`cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one")
    steps: int = setting(100, "Rollouts to train on", ge=0)
    seed: int = setting(0, "For the data order and the samples", ge=0, le=2**32 - 1)
    out: PathText = setting("runs/train", "The run's folder")
    save_every: int = setting(
        25, "Steps between checkpoints. 0 saves only at the end or on a signal", ge=0
    )
    keep_checkpoints: int = setting(2, "Checkpoints to keep. 0 writes none", ge=0)
    micro_batch_tokens: int = setting(
        8192, "Tokens in one forward and backward pass. A longer sequence runs alone", ge=1
    )
    updates_per_rollout: int = setting(
        1, "Optimiser steps that share a rollout's answers between them", ge=1
    )
    rollout: RolloutOptions = setting(RolloutOptions, "Sampling")
    optim: OptimOptions = setting(OptimOptions, "The optimiser")
    loss: LossOptions = setting(LossOptions, "The policy loss")
    kl_weight: float = setting(
        0.0, "Weight of a KL term to the starting model, which takes a second packed copy", ge=0
    )
    eval: EvalOptions = setting(EvalOptions, "Validation")
    log: LogOptions = setting(LogOptions, "What is recorded")
    # Programs give these by position too, so a new setting goes last.
    reward_weights: list[float] = setting(list, "One for each reward of a list. By default all 1")
    reward_workers: int | None = setting(
        None, "Most processes for a reward. Set, a function gets one group a call", ge=1, le=256
    )
    reward_retries: int = setting(RETRIES, "Further tries of a reward that raises", ge=0, le=20)
    later_updates: Literal["held", "ratio"] | None = setting(
        None,
        "`held` takes all of a rollout's gradients at the sampler's weights, `ratio` at the "
        "latest. By default `held` for 4-bit activations",
    )
    epochs: float | None = setting(None, "Passes over the data, in place of `steps`", gt=0, le=1e6)
    resume_from: PathText | None = setting(
        None, "Another run or its checkpoint to branch from, with its optimiser, step and logs"
    )
    accept_edits: bool = setting(
        False, "Resume although the reward's code, the data or the reference weights have changed"
    )
    warm_start: WarmStartOptions = setting(WarmStartOptions, "Preparing the model for the recipe")
    algorithm: Literal["grpo", "sft"] = setting(
        "grpo", "`sft`, which `minite sft` sets, trains on the data's own answers"
    )
    teacher: TeacherOptions = setting(TeacherOptions, "On-policy distillation")
    lora: LoraOptions = setting(LoraOptions, "Low-rank adapters on a frozen model")

    def __post_init__(self) -> None:
        required = {"model.path": self.model.path, "data.path": self.data.path, "out": self.out}
        if self.rollout.environment and not self.warm_start.steps:
            del required["data.path"]  # Its `reset` may write the prompts.
        for key, value in required.items():
            if not value:
                raise InputError(f"{key} is not set. Give it in the config file or as {key}=...")
        if self.eval.keep_best and not self.eval.path:
            raise InputError("eval.keep_best needs validation prompts: set eval.path")
        num_answers = self.rollout.prompts * self.rollout.n
        _at_most("updates_per_rollout", self.updates_per_rollout, num_answers)
        if self.epochs is not None and self.rollout.dynamic_sampling:
            raise InputError(
                "epochs cannot be turned into steps under rollout.dynamic_sampling, which draws "
                "a varying number of prompts. Set steps instead."
            )
        if self.algorithm == "sft":
            self._refuse_policy_settings()
        elif self.reward in ("none", []) and not (self.teacher.path or self.rollout.environment):
            raise InputError(
                "without a reward there is nothing to learn: name one, or set teacher.path"
            )

    @property
    def validation_data(self) -> DataOptions:
        return replace(self.data, path=self.eval.path or "", split=self.eval.split or "test")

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
        if self.warm_start.steps:
            check_quantises(learner)
        return learner, Recipe.resolve(self.rollout.recipe or {}, base=learner)

    def reference_recipe(self) -> Recipe:
        """Without its warm start, the quantised model would be no model to stay close to."""
        return Recipe.resolve("bf16" if self.warm_start.steps else self.recipe)

    def _refuse_policy_settings(self) -> None:
        in_use = {
            "loss.*": self.loss != LossOptions(),
            "kl_weight": self.kl_weight,
            "teacher.path": self.teacher.path,
            "updates_per_rollout": self.updates_per_rollout > 1,
            "rollout.environment": self.rollout.environment,
            "rollout.tools": self.rollout.tools,
            "rollout.recipe": self.rollout.recipe,
            "rollout.temperature": self.rollout.temperature != 1,
        }
        if names := [name for name, is_set in in_use.items() if is_set]:
            raise InputError(
                f"sft samples nothing, so it takes no {', '.join(names)}. Remove that."
            )


def _at_most(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise InputError(f"{what} must be at most {limit:,}, got {value:,}")
