"""Samples answers to prompts, scores them and gives them advantages."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

import torch

from minite.data.order import Order
from minite.data.prompts import Prompts
from minite.distributed.ranks import Ranks
from minite.engine.sampler import Sampler
from minite.objective import group_advantages
from minite.rewards import Answer, Reward
from minite.rewards.scores import answer_record, pass_at_n, summarise, summarise_answers
from minite.rollout.batches import Rollout
from minite.rollout.environments import Environment
from minite.rollout.episodes import Draws
from minite.rollout.sampling import Actor
from minite.rollout.stops import Stops
from minite.rollout.trajectory import Trajectory
from minite.support.clock import timed
from minite.training.config import TrainConfig

# Dynamic sampling drops a group whose rewards spread less than this.
_LEAST_SPREAD = 1e-6


@dataclass(frozen=True)
class Experience:
    """A step's rollouts, and the position after the last prompt drawn."""

    rollouts: Sequence[Rollout]
    position: int
    metrics: dict[str, float]


class Collector:
    """Each rank samples and scores its share of the prompts, and gets the answers of all."""

    def __init__(
        self,
        config: TrainConfig,
        sampler: Sampler,
        prompts: Prompts,
        reward: Reward,
        ranks: Ranks,
        environment: Environment | None = None,
    ) -> None:
        self._ranks = ranks
        self._config = config
        self._options = config.rollout
        self._prompts = prompts
        self._order = Order(prompts.examples, config.seed, config.data.shuffle)
        self._reward = reward
        self._step = 0
        self._device = sampler.model.device
        self._actor = Actor(
            sampler,
            Stops(prompts, config.rollout.stop_tokens),
            environment,
            cache_tokens=config.rollout.cache_tokens,
            max_batch=config.rollout.max_batch,
        )

    def collect(self, position: int, step: int = 0) -> Experience:
        """Samples a group of answers to each of the next prompts."""
        options = self._options
        self._step = step
        metrics: dict[str, float] = {}
        sampled: list[Trajectory] = []
        groups: list[list[Trajectory]] = []
        for _ in range(options.max_rounds if options.dynamic_sampling else 1):
            positions = range(position, position + options.prompts)
            position = positions.stop
            indices = [self._order.at(p) for p in positions]
            scored = self._sample(
                self._prompts,
                indices,
                positions,
                metrics,
                n=options.n,
                temperature=options.temperature,
                top_p=options.top_p,
                top_k=options.top_k,
                keep_routes=options.replay_routing,
            )
            sampled += scored
            drawn = (_known(scored[i : i + options.n]) for i in range(0, len(scored), options.n))
            groups += filter(_spread if options.dynamic_sampling else None, drawn)
            if len(groups) >= options.prompts:
                break
        groups = groups[: options.prompts]
        lengths = torch.tensor([item.num_sampled for group in groups for item in group])
        rollouts = [one for group in groups for one in self._with_advantages(group, lengths)]
        metrics = _summarise(sampled) | _by_source(sampled) | {"groups": len(groups), **metrics}
        return Experience(rollouts, position, metrics)

    def evaluate(self, prompts: Prompts) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """The figures and the answers on other prompts, with the same random draws each time."""
        options = self._config.eval
        metrics: dict[str, float] = {}
        indices = range(len(prompts))
        scored = self._sample(
            prompts, indices, indices, metrics, n=options.n, temperature=options.temperature
        )
        figures = _summarise(scored) | {"answers": len(scored), **metrics}
        if options.n > 1:
            figures["pass_at_n"] = pass_at_n([item.score for item in scored], options.n)
        figures |= _by_source(scored, options.n)
        return figures, [answer_record(item.answer, item.score) for item in scored]

    def _sample(
        self,
        prompts: Prompts,
        indices: Sequence[int],
        request_ids: Sequence[int],
        metrics: dict[str, float],
        **sampling: Any,
    ) -> list[Trajectory]:
        n = sampling["n"]
        answers: dict[int, Answer] = {}
        num_ended: Counter[int] = Counter()

        def begin_scoring(ended: dict[int, Trajectory]) -> None:
            whole: list[Answer] = []
            for place, one in ended.items():
                answers[place], group = one.answer._replace(step=self._step), place // n
                num_ended[group] += 1
                if num_ended[group] == n:
                    whole += (answers[group * n + i] for i in range(n))
            self._reward.begin(whole)

        with timed(metrics, "rollout", self._device):
            examples = [prompts.examples[index] for index in self._ranks.share(indices)]
            draws = Draws(
                max_new_tokens=self._options.max_new_tokens, seed=self._config.seed, **sampling
            )
            own_ids = self._ranks.share(request_ids)
            drawn = self._actor.sample(prompts, examples, own_ids, draws, begin_scoring)
        with timed(metrics, "reward", self._device):
            scores = self._reward.score([answers[place] for place in range(len(drawn))])
        return self._ranks.join(
            [replace(one, score=score) for one, score in zip(drawn, scores, strict=True)]
        )

    def _with_advantages(
        self, group: Sequence[Trajectory], lengths: torch.Tensor
    ) -> list[Trajectory]:
        limit, buffer = self._options.max_new_tokens, self._options.overlong_buffer
        rewards = [s.reward + overlong_penalty(len(s.tokens), limit, buffer) for s in group]
        advantages = group_advantages(
            torch.tensor([rewards], dtype=torch.float64),
            lengths=torch.tensor([[s.num_sampled for s in group]]),
            update_lengths=lengths,
            options=self._config.loss,
        )[0].tolist()
        return [
            replace(s, advantage=advantage) for s, advantage in zip(group, advantages, strict=True)
        ]


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's: 0 up to `buffer` tokens short of the limit, then falling to -1 at the limit."""
    return -max(0.0, (length - (limit - buffer)) / buffer) if buffer else 0.0


def _known(group: Sequence[Trajectory]) -> list[Trajectory]:
    """An answer that could not be scored takes no part in the mean, the spread or the loss."""
    return [item for item in group if item.score.value is not None]


def _spread(group: Sequence[Trajectory]) -> bool:
    return len(group) > 1 and stdev(item.reward for item in group) > _LEAST_SPREAD


def _summarise(scored: Sequence[Trajectory]) -> dict[str, float]:
    entropy = torch.cat([item.entropy for item in scored])
    return {
        **summarise([item.score for item in scored]),
        "entropy": fmean(entropy.tolist()),
        **summarise_answers([item.answer for item in scored]),
    }


def _by_source(scored: Sequence[Trajectory], n: int = 1) -> dict[str, float]:
    """Figures such as `reward/NAME`, for each named source among the answers."""
    parts: dict[str, list[Trajectory]] = {}
    for item in scored:
        parts.setdefault(item.answer.example.source.name, []).append(item)
    parts.pop("", None)
    metrics: dict[str, float] = {}
    for name, part in parts.items():
        figures = _summarise(part) | {"answers": len(part)}
        if n > 1:
            figures["pass_at_n"] = pass_at_n([item.score for item in part], n)
        metrics |= {f"{key}/{name}": value for key, value in figures.items()}
    return metrics
