"""Sets a run up, cheapest checks first, and resumes it if its folder has a checkpoint."""

import importlib.util
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from minite.data.examples import Example, fingerprint, load_examples
from minite.data.prompts import Prompts, load_tokenizer
from minite.distributed.ranks import Ranks
from minite.engine.sampler import Sampler
from minite.model import Model, files
from minite.rewards import BUILT_IN, Answer, Reward
from minite.runs.folder import RunFolder
from minite.runs.shared_folder import FollowedFolder, check_shared, replacing_together
from minite.runs.sources import Source
from minite.support.clock import timed
from minite.support.errors import InputError
from minite.support.settings import flatten
from minite.training import trackers
from minite.training.checkpoints import Progress, find_checkpoints, load_checkpoint, save_checkpoint
from minite.training.codes import CodeWatch
from minite.training.config import TrainConfig
from minite.training.journal import Journal
from minite.training.learner import Learner
from minite.training.memory_plan import make_plan
from minite.training.resume import check_resumable, describe_run
from minite.training.rollouts import Collector

_CALIBRATION_PROMPTS = 64


@contextmanager
def open_run(config: TrainConfig, ranks: Ranks) -> Iterator["Run"]:
    with ExitStack() as resources:
        yield Run(config, ranks, resources)


class Run:
    """The parts that the loop works with. `resources` ends the lock, the reward and the logs."""

    def __init__(self, config: TrainConfig, ranks: Ranks, resources: ExitStack) -> None:
        self._config = config
        self._ranks = ranks
        self._recipe, self._sampler_recipe = config.recipes()
        path = config.model.path
        self._model_path = Source.find(path).folder if Path(path).expanduser().is_dir() else path
        self._aligned = self._sampler_recipe == self._recipe and self._recipe.zero_gap
        self._device = ranks.device
        if config.log.wandb:
            trackers.require_wandb()
        settings = {key.replace(".", "_"): value for key, value in flatten(asdict(config))}
        reward = resources.enter_context(Reward(config.reward, config.reward_time_limit, settings))
        examples, held_out = _load_data(config, reward)

        self._folder = (RunFolder if ranks.leads else FollowedFolder)(config.out)
        resources.enter_context(self._folder.locked())
        check_shared(self._folder, ranks)
        manifest, notes = self._check_folder(fingerprint(examples))

        if self._device.type == "cuda" and ranks.leads:
            self._warn_if_too_large(torch.cuda.get_device_properties(self._device).total_memory)
        models = self._load_models()
        self._tokenizer = load_tokenizer(self._model.folder)
        prompts = self._prompts(examples)
        for model in models:  # Before any checkpoint is read, so that a resumed run gets the same.
            if model.needs_calibration:
                model.calibrate(map(prompts.encode, examples[:_CALIBRATION_PROMPTS]))
        self._held_out = self._prompts(held_out, config.eval.path) if held_out else None
        self.collector = Collector(config, self._sampler, prompts, reward, ranks)
        self.progress = self._resume()
        self._codes = CodeWatch(self._sampler.model)

        self._folder.write_manifest(manifest)
        self._folder.rewind_logs(self.progress.step if find_checkpoints(self._folder) else -1)
        ranks.wait()  # Each rank's journal reads the logs as rank 0 has left them.
        tracks = self._open_trackers(resources, manifest, notes) if ranks.leads else []
        self.journal = Journal(
            config, self._folder, prompts, tracks, self._aligned, quiet=not ranks.leads
        )
        self.journal.say("\n".join([self._model.describe(), *notes]))
        self.journal.show_progress(resources)
        ranks.take_metrics()  # Setting up is no part of the first step.

    def sync(self) -> dict[str, float]:
        """Repacks the weights in place, for the learner and the sampler alike."""
        metrics: dict[str, float] = {}
        with timed(metrics, "sync", self._device):
            self._sync_models()
        return metrics | self._codes.changed_share() | self._ranks.take_metrics()

    def evaluate_if_due(self) -> None:
        step, every = self.progress.step, self._config.eval.every
        is_due = step in (0, self._config.steps) or (every and step % every == 0)
        if self._held_out and is_due and not self.journal.has_evaluated(step):
            self.journal.record_evaluation(step, self.collector.evaluate(self._held_out))

    def save_if_due(self) -> None:
        if self._config.save_every and self.progress.step % self._config.save_every == 0:
            self.save()

    def save(self) -> None:
        if keep := self._config.keep_checkpoints:
            save_checkpoint(self._folder, self.learner, self.progress, keep)

    def save_after_fault(self) -> None:
        """Keeps the steps so far, unless the other ranks would have to take part."""
        if self.progress.step and not self._ranks.joined:
            self.save()

    def export_model(self) -> None:
        with replacing_together(self._folder.model, self._ranks) as draft:
            self._model.save_pretrained(draft)
            self._ranks.on_leader(lambda: self._tokenizer.save_pretrained(draft))

    def _check_folder(self, data_hash: str) -> tuple[dict[str, Any], list[str]]:
        """The manifest to write, and what to tell the user about the run that was there."""
        folder = self._folder
        description = describe_run(self._config, self._recipe, self._sampler_recipe, data_hash)
        if any(other != description for other in self._ranks.gather(description)):
            raise InputError("the ranks differ in their settings or data: give all hosts the same")
        manifest = {"id": uuid.uuid4().hex, **description}
        before, checkpoints = folder.read_manifest(), find_checkpoints(folder)
        if before and checkpoints:
            changes = [f"changed {change}" for change in check_resumable(before, manifest)]
            return manifest | {"id": before["id"]}, [f"resuming from {checkpoints[-1]}", *changes]
        if folder.model.exists():
            raise InputError(
                f"the run in {folder.path} has ended and kept no checkpoint to go on from. "
                "Choose another out."
            )
        return manifest, [f"{folder.path} has no checkpoint: starting over"] if before else []

    def _warn_if_too_large(self, memory: int) -> None:
        sizes = files.read_config(files.find_folder(self._model_path, weights=False))
        plan = make_plan(self._config, sizes, memory, self._ranks.size, self._ranks.joined)
        if shortfall := plan.shortfall(memory):
            print(f"warning: {shortfall}", file=sys.stderr)

    def _load_models(self) -> list[Model]:
        config, options = self._config, self._config.rollout
        source: dict[str, Any] = {"recipe": self._recipe, "device": self._device}
        kind = Model
        if self._ranks.joined:
            from minite.distributed.model import ShardedModel  # FSDP2 is slow to import.

            kind = ShardedModel.on(self._ranks)
        self._model = kind.from_pretrained(self._model_path, masters=True, **source)
        if options.replay_routing and not self._model.config.num_experts:
            raise InputError("rollout.replay_routing needs a model with experts")
        self._model.recompute = config.model.recompute
        is_shared = self._sampler_recipe == self._recipe
        self._sampler = Sampler(
            self._model if is_shared else self._model.with_recipe(self._sampler_recipe),
            cache_tokens=options.cache_tokens,
            max_batch=options.max_batch,
        )
        reference = None
        if config.kl_weight:
            reference = Model.from_pretrained(self._model_path, masters=False, **source)
        self.learner = Learner(
            self._model,
            config.optim,
            config.loss,
            micro_batch_tokens=config.micro_batch_tokens,
            temperature=options.temperature,
            aligned=self._aligned,
            updates_per_rollout=config.updates_per_rollout,
            reference=reference,
            kl_weight=config.kl_weight,
            ranks=self._ranks,
        )
        return [
            model for model in (self._model, self._sampler.model, reference) if model is not None
        ]

    def _prompts(self, examples: list[Example], path: str | None = None) -> Prompts:
        data = replace(self._config.data, path=path or self._config.data.path)
        limits = self._model.config.max_positions, self._config.rollout.max_new_tokens
        return Prompts(examples, self._tokenizer, data, *limits)

    def _resume(self) -> Progress:
        checkpoints = find_checkpoints(self._folder)
        if not checkpoints:
            return Progress()
        progress = load_checkpoint(checkpoints[-1], self.learner)
        if progress.step > self._config.steps:
            raise InputError(
                f"the run in {self._folder.path} is at step {progress.step}, past "
                f"steps={self._config.steps}. Raise steps, or choose another out."
            )
        self._sync_models()
        return progress

    def _sync_models(self) -> None:
        self._model.sync()
        if self._sampler.model is not self._model:
            self._sampler.sync()

    def _open_trackers(
        self, resources: ExitStack, manifest: dict[str, Any], notes: list[str]
    ) -> list[trackers.Track]:
        log, path = self._config.log, self._folder.path
        opening = [trackers.wandb(log.wandb, path, manifest)] if log.wandb else []
        if log.tensorboard and importlib.util.find_spec("tensorboardX"):
            first_step = self.progress.step + 1 if self.progress.step else 0
            opening.append(trackers.tensorboard(path / "tensorboard", first_step))
        elif log.tensorboard:
            notes.append("no TensorBoard log: tensorboardX is not installed")
        return [resources.enter_context(tracker) for tracker in opening]


def _load_data(config: TrainConfig, reward: Reward) -> tuple[list[Example], list[Example]]:
    """The training and the validation examples. One group's worth tries the reward out."""
    needs = {"need_labels": config.reward in BUILT_IN, "keep_records": reward.needs_records}
    examples = load_examples(config.data, **needs)
    if config.reward not in BUILT_IN:
        reward([Answer(examples[0], examples[0].label or "0", [0], [0])] * config.rollout.n)
    if not config.eval.path:
        return examples, []
    validation = replace(config.data, path=config.eval.path, split=config.eval.split or "test")
    return examples, load_examples(validation, **needs)[: config.eval.limit]
