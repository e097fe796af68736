"""Supervised fine-tuning's experience: the answers come from the data, not from the sampler."""

from statistics import fmean
from typing import Any

import torch

from minite.data.examples import Example, by_source
from minite.data.order import Order
from minite.data.prompts import Prompts
from minite.distributed.ranks import Ranks
from minite.model import Model
from minite.rollout.batches import Rollout, split_by_tokens
from minite.support.clock import timed
from minite.support.errors import InputError
from minite.training.config import TrainConfig
from minite.training.rollouts import Experience


class GivenAnswers:
    """Stands where `Collector` does. An answer follows the very prompt that sampling would use."""

    def __init__(
        self, config: TrainConfig, model: Model, tokenizer: Any, prompts: Prompts, ranks: Ranks
    ) -> None:
        self._config = config
        self._model = model
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._ranks = ranks
        self._order = Order(prompts.examples, config.seed, config.data.shuffle)
        self._end = prompts.answer_end(model.config.stop_tokens)
        if not self._end:
            raise InputError(
                "the model names no end token to close its answers with: set eos_token"
            )
        # A token is at least a byte, so only the long examples of a large file need tokenising.
        room = model.config.max_positions - len(prompts.encode(prompts.examples[0]))
        for example in prompts.examples:
            text = f"{example.prompt}{example.template_args}{example.label}"
            if len(text.encode(errors="replace")) >= room:
                self._rollout(prompts, example)

    def collect(self, position: int, step: int = 0) -> Experience:
        config, prompts = self._config, self._prompts
        positions = range(position, position + config.rollout.prompts)
        rollouts = [self._rollout(prompts, prompts.examples[self._order.at(p)]) for p in positions]
        length = fmean(len(rollout.tokens) for rollout in rollouts)
        return Experience(rollouts, positions.stop, {"length": length})

    def evaluate(self, prompts: Prompts) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """The loss on other examples. Nothing is sampled, so there are no answers to keep."""
        figures: dict[str, float] = {"answers": len(prompts)}
        total, num_tokens = 0.0, 0
        with timed(figures, "scoring", self._model.device):
            for source, examples in by_source(prompts.examples):
                rollouts = [self._rollout(prompts, example) for example in examples]
                loss, size = self._summed_loss(rollouts), sum(len(r.tokens) for r in rollouts)
                total, num_tokens = total + loss, num_tokens + size
                if source.name:
                    figures[f"loss/{source.name}"] = loss / size
        self._model.routing_statistics()  # These tokens are no part of the next step's.
        return {"loss": total / num_tokens, **figures}, []

    @torch.no_grad()
    def _summed_loss(self, rollouts: list[Rollout]) -> float:
        own = 0.0
        for batch in split_by_tokens(self._ranks.share(rollouts), self._config.micro_batch_tokens):
            rows = self._model.log_probs([r.prompt for r in batch], [r.tokens for r in batch])
            own -= torch.cat(rows).double().sum().item()
        return sum(self._ranks.gather(own))

    def _rollout(self, prompts: Prompts, example: Example) -> Rollout:
        prompt, limit = prompts.encode(example), self._model.config.max_positions
        answer = self._tokenizer.encode(example.label, add_special_tokens=False, verbose=False)
        if answer[-1:] != self._end:
            answer += self._end
        if len(prompt) + len(answer) > limit:
            raise InputError(
                f"{example.source.path}, {example.where}: the prompt's {len(prompt)} tokens and "
                f"the answer's {len(answer)} exceed the model's {limit} positions. Shorten it."
            )
        return Rollout(prompt, answer, torch.zeros(len(answer)))
