"""The models of a run: the policy, the sampler that follows it, the KL reference and a teacher."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from minite.checkpoint import experts
from minite.distributed.launch import model_class
from minite.distributed.ranks import Ranks
from minite.engine.sampler import Sampler
from minite.model import Model, files, parameter_shapes
from minite.model.lora import LoraOptions
from minite.support.clock import timed
from minite.support.errors import InputError
from minite.training.codes import CodeWatch
from minite.training.config import TrainConfig
from minite.training.fitting import describe_shortfall, ways_to_fit
from minite.training.memory_plan import make_plan
from minite.training.teacher import load_teacher


class Models:
    """
    The policy is read from `path`, and the reference from `reference`.

    Attributes:
        aligned: the sampler and the policy must agree bit for bit.
    """

    def __init__(
        self, config: TrainConfig, path: str | Path, reference: Path | None, ranks: Ranks
    ) -> None:
        recipe, sampler_recipe = config.recipes()
        options = config.rollout
        source: dict[str, Any] = {"recipe": recipe, "device": ranks.device, "lora": config.lora}
        self.policy = model_class(ranks, config.lora).from_pretrained(path, masters=True, **source)
        if options.replay_routing and not self.policy.config.num_experts:
            raise InputError("rollout.replay_routing needs a model with experts")
        if ranks.leads:
            _warn_if_not_exportable(self.policy)
        self.policy.recompute = config.model.recompute
        self.policy.keep_attention = config.model.keep_attention
        self.sampler = Sampler(
            self.policy if sampler_recipe == recipe else self.policy.with_recipe(sampler_recipe),
            cache_tokens=options.cache_tokens,
            max_batch=options.max_batch,
        )
        self.reference = None
        if reference:
            exact = config.reference_recipe()
            self.reference = Model.from_pretrained(reference, exact, ranks.device, masters=False)
        self.teacher = load_teacher(config.teacher, self.policy)
        self.max_positions = min(m.config.max_positions for m in (self.policy, self.teacher) if m)
        self.aligned = sampler_recipe == recipe and recipe.zero_gap
        self._ranks = ranks
        self._codes = CodeWatch(self.sampler.model)

    def describe_adapters(self, config: TrainConfig) -> list[str]:
        if (base := self.policy.base) is None:
            unused = "warning: lora.rank is 0, so the whole model trains and lora.* does nothing"
            return [unused] * (config.lora != LoraOptions())
        count = sum(p.numel() for p in self.policy.parameters() if p.requires_grad)
        lines = [f"training {count:,} adapter parameters ({self.policy.lora})"]
        if not (base.on_hub or base.folder.is_relative_to(Path(config.out).expanduser().resolve())):
            lines += [f"note: this run saves only adapters, so keep {base.folder} as it is"]
        return lines

    def calibrate(self, sequences: Iterable[list[int]]) -> None:
        """Gives static activation scales to the models whose recipe has them."""
        models = (self.policy, self.sampler.model, self.reference, self.teacher)
        wanting = dict.fromkeys(m for m in models if m is not None and m.needs_calibration)
        sequences = list(sequences) if wanting else []
        for model in wanting:
            model.calibrate(sequences)

    def scales(self) -> dict[str, dict[str, float]]:
        """The static activation scales. They were measured on weights that have since changed."""
        return {"policy": self.policy.input_amax, "sampler": self.sampler.model.input_amax}

    def restore_scales(self, scales: Mapping[str, Mapping[str, float]]) -> None:
        """After `calibrate`. A branch in another recipe takes those that it has a use for."""
        for role, model in (("policy", self.policy), ("sampler", self.sampler.model)):
            saved = scales.get(role, {})
            model.input_amax = {name: saved[name] for name in saved.keys() & model.input_amax}

    def sync(self) -> dict[str, float]:
        """Repacks the weights in place, for the learner and the sampler alike."""
        metrics: dict[str, float] = {}
        with timed(metrics, "sync", self._ranks.device):
            self.policy.sync()
            if self.sampler.model is not self.policy:
                self.sampler.sync()
        return metrics | self._codes.changed_share() | self._ranks.take_metrics()


def _warn_if_not_exportable(model: Model) -> None:
    if fault := next(experts.mixed_by_recipe(model.recipe, parameter_shapes(model.config)), None):
        problem = f"`minite export` will refuse this recipe: {fault.tensor} {fault.cause}"
        print(f"warning: {problem}. {experts.ADVICE}", file=sys.stderr)


def warn_if_too_large(config: TrainConfig, path: str | Path, ranks: Ranks) -> None:
    memory = min(ranks.gather(torch.cuda.get_device_properties(ranks.device).total_memory))
    if not ranks.leads:
        return
    sizes = files.read_config(files.find_folder(path, weights=False))
    job = config, sizes, memory, ranks.size, ranks.joined
    if (needed := make_plan(*job).needed) > memory:
        shortfall = describe_shortfall(needed, memory, ways_to_fit(*job))
        print(f"warning: {shortfall}", file=sys.stderr)
