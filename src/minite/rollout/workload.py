"""A fixed set of prompts to answer, and the gap between sampler and learner on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minite.data.examples import DataOptions, Example
from minite.data.prompts import Prompts, load_tokenizer
from minite.engine.sampler import Sampler
from minite.model import Model
from minite.objective import gap_statistics
from minite.rollout.batches import Rollout, split_by_tokens

_MICRO_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Workload:
    """The prompts of a measurement, and how they are answered."""

    prompts: Sequence[Sequence[int]]
    n: int = 1
    max_new_tokens: int = 64
    temperature: float = 1.0
    seed: int = 0
    stop_tokens: Sequence[int] = ()

    @classmethod
    def of(
        cls,
        examples: Sequence[Example],
        options: DataOptions,
        model: Model,
        max_new_tokens: int,
        **sampling: Any,
    ) -> "Workload":
        tokenizer, positions = load_tokenizer(model.folder), model.config.max_positions
        prompts = Prompts(examples, tokenizer, options, positions, max_new_tokens)
        encoded = [prompts.encode(example) for example in prompts.examples]
        return cls(
            encoded, max_new_tokens=max_new_tokens, stop_tokens=prompts.end_tokens, **sampling
        )

    @property
    def sampling(self) -> dict[str, Any]:
        names = ("max_new_tokens", "temperature", "seed", "stop_tokens")
        return {name: getattr(self, name) for name in names}

    def calibrated(self, model: Model) -> Model:
        if model.needs_calibration:
            model.calibrate(self.prompts)
        return model

    def sample(self, model: Model) -> list[Rollout]:
        done = Sampler(model).generate(self.prompts, self.n, **self.sampling)
        return [
            Rollout(self.prompts[i // self.n], c.tokens, c.log_probs) for i, c in enumerate(done)
        ]

    def measure(self, sampler: Model | Sequence[Rollout], learner: Any) -> dict[str, float]:
        """The gap's statistics, on answers that a model draws or has drawn."""
        rollouts = self.sample(sampler) if isinstance(sampler, Model) else sampler
        sampled = torch.cat([torch.as_tensor(rollout.sampler_log_probs) for rollout in rollouts])
        scored = torch.cat(learner_log_probs(learner, rollouts, self.temperature))
        return gap_statistics(scored - sampled)


def learner_log_probs(
    learner: Any, rollouts: Sequence[Rollout], temperature: float
) -> list[Tensor]:
    """`learner` has the `log_probs` method of Model. Each graph is dropped before the next."""
    found: dict[Rollout, Tensor] = {}
    for batch in split_by_tokens(rollouts, _MICRO_BATCH_TOKENS):
        prompts, responses = [r.prompt for r in batch], [r.tokens for r in batch]
        detached = [v.detach().cpu() for v in learner.log_probs(prompts, responses, temperature)]
        found.update(zip(batch, detached, strict=True))
    return [found[rollout] for rollout in rollouts]
