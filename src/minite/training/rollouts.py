"""Samples answers to prompts, scores them and gives them advantages."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import torch

from minite.data.order import example_at
from minite.data.prompts import Prompts
from minite.distributed.ranks import Ranks
from minite.engine.sampler import Completion, Sampler
from minite.objective import group_advantages
from minite.rewards import Answer, Reward
from minite.rollout.batches import Rollout
from minite.support.clock import timed
from minite.training.config import TrainConfig

# Dynamic sampling drops a group whose rewards spread less than this.
_LEAST_SPREAD = 1e-6


@dataclass(frozen=True)
class Scored:
    answer: Answer
    completion: Completion
    reward: float


@dataclass(frozen=True)
class Experience:
    """A step's rollouts, each beside its answer, and the position after the last prompt drawn."""

    rollouts: list[Rollout]
    scored: list[Scored]
    position: int
    metrics: dict[str, float]


class Collector:
    """Each rank samples and scores its share of the prompts, and gets the answers of all."""

    def __init__(
        self, config: TrainConfig, sampler: Sampler, prompts: Prompts, reward: Reward, ranks: Ranks
    ) -> None:
        self._ranks = ranks
        self._config = config
        self._options = config.rollout
        self._sampler = sampler
        self._prompts = prompts
        self._reward = reward
        self._step = 0
        self._stop_tokens = prompts.token_ids(config.rollout.stop_tokens)

    def collect(self, position: int, step: int = 0) -> Experience:
        """Samples a group of answers to each of the next prompts."""
        config, options = self._config, self._options
        self._step = step
        metrics: dict[str, float] = {}
        sampled: list[Scored] = []
        groups: list[list[Scored]] = []
        for _ in range(options.max_rounds if options.dynamic_sampling else 1):
            positions = range(position, position + options.prompts)
            position = positions.stop
            size = len(self._prompts)
            indices = [example_at(p, size, config.seed, config.data.shuffle) for p in positions]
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
            drawn = (scored[i : i + options.n] for i in range(0, len(scored), options.n))
            groups += [g for g in drawn if not options.dynamic_sampling or _spread(g)]
            if len(groups) >= options.prompts:
                break
        kept = [item for group in groups[: options.prompts] for item in group]
        metrics = _summarise(sampled) | {"groups": len(kept) // options.n, **metrics}
        return Experience(self._with_advantages(kept), kept, position, metrics)

    def evaluate(self, prompts: Prompts) -> dict[str, float]:
        """The mean reward on other prompts, with the same random draws each time."""
        options = self._config.eval
        metrics: dict[str, float] = {}
        indices = range(len(prompts))
        scored = self._sample(
            prompts, indices, indices, metrics, n=options.n, temperature=options.temperature
        )
        return _summarise(scored) | {"answers": len(scored), **metrics}

    def _sample(
        self,
        prompts: Prompts,
        indices: Sequence[int],
        request_ids: Sequence[int],
        metrics: dict[str, float],
        **sampling: Any,
    ) -> list[Scored]:
        device = self._sampler.model.device
        with timed(metrics, "rollout", device):
            examples = [prompts.examples[index] for index in self._ranks.share(indices)]
            encoded = [prompts.encode(example) for example in examples]
            completions = self._sampler.generate(
                encoded,
                max_new_tokens=self._options.max_new_tokens,
                seed=self._config.seed,
                request_ids=self._ranks.share(request_ids),
                stop_tokens=prompts.end_tokens + self._stop_tokens,
                **sampling,
            )
            self._sampler.release()
        with timed(metrics, "reward", device):
            answers = []
            for index, done in enumerate(completions):
                example, prompt = examples[index // sampling["n"]], encoded[index // sampling["n"]]
                truncated = done.finish_reason == "length"
                # The user's own stop token, such as a closing tag, is part of the answer.
                is_whole = truncated or done.tokens[-1] in self._stop_tokens
                text = prompts.decode(done.tokens if is_whole else done.tokens[:-1])
                answers.append(Answer(example, text, prompt, done.tokens, truncated, self._step))
            timeouts = self._reward.num_timeouts
            rewards = self._reward(answers)
            timeouts = self._reward.num_timeouts - timeouts
        timeouts = sum(self._ranks.gather(timeouts))
        metrics["reward_timeouts"] = metrics.get("reward_timeouts", 0) + timeouts
        return self._ranks.join(
            [Scored(*parts) for parts in zip(answers, completions, rewards, strict=True)]
        )

    def _with_advantages(self, scored: Sequence[Scored]) -> list[Rollout]:
        limit, buffer = self._options.max_new_tokens, self._options.overlong_buffer
        rewards = [s.reward + overlong_penalty(len(s.answer.tokens), limit, buffer) for s in scored]
        by_group = torch.tensor(rewards, dtype=torch.float64).view(-1, self._options.n)
        advantages = group_advantages(by_group).flatten().tolist()
        return [
            Rollout(
                s.answer.prompt_tokens,
                s.completion.tokens,
                s.completion.log_probs,
                advantage,
                s.completion.routes,
            )
            for s, advantage in zip(scored, advantages, strict=True)
        ]


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's: 0 up to `buffer` tokens short of the limit, then falling to -1 at the limit."""
    return -max(0.0, (length - (limit - buffer)) / buffer) if buffer else 0.0


def _spread(group: Sequence[Scored]) -> bool:
    return stdev(item.reward for item in group) > _LEAST_SPREAD


def _summarise(scored: Sequence[Scored]) -> dict[str, float]:
    entropy = torch.cat([item.completion.entropy for item in scored])
    return {
        "reward": fmean(item.reward for item in scored),
        "entropy": fmean(entropy.tolist()),
        "length": fmean(len(item.answer.tokens) for item in scored),
        "truncated_share": fmean(item.answer.truncated for item in scored),
    }
