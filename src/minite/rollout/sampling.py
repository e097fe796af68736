"""From examples to trajectories, for training and evaluation alike."""

from collections.abc import Sequence
from typing import Any

from minite.data.examples import Example
from minite.data.prompts import Prompts
from minite.engine.engine import Engine
from minite.engine.sampler import Sampler
from minite.rewards.answers import read_answer
from minite.rollout.environments import Environment
from minite.rollout.episodes import Draws, Episodes
from minite.rollout.stops import Stops
from minite.rollout.trajectory import Trajectory


class Actor:
    """Single answers are a closed batch for `sampler`. Episodes get an `Engine` with `options`."""

    def __init__(
        self, sampler: Sampler, stops: Stops, environment: Environment | None, **options: Any
    ) -> None:
        self._sampler, self._stops, self._environment = sampler, stops, environment
        self._engine = Engine(sampler.model, **options) if environment else None

    def sample(
        self,
        prompts: Prompts,
        examples: Sequence[Example],
        request_ids: Sequence[int],
        draws: Draws,
    ) -> list[Trajectory]:
        """`draws.n` for each example, in order. The KV cache is then freed."""
        if self._engine and self._environment:
            arguments = prompts, examples, request_ids, draws, self._stops, self._environment
            trajectories = Episodes(self._engine, *arguments).play()
        else:
            trajectories = self._answer(prompts, examples, request_ids, draws)
        (self._engine or self._sampler).release()
        return trajectories

    def _answer(
        self,
        prompts: Prompts,
        examples: Sequence[Example],
        request_ids: Sequence[int],
        draws: Draws,
    ) -> list[Trajectory]:
        encoded = [prompts.encode(example) for example in examples]
        completions = self._sampler.generate(
            encoded, request_ids=request_ids, **self._stops.arguments, **draws._asdict()
        )
        trajectories = []
        for index, (done, shown) in enumerate(map(self._stops.cut, completions)):
            group, truncated = index // draws.n, done.finish_reason == "length"
            prompt = encoded[group]
            answer = read_answer(prompts, examples[group], prompt, done.tokens, truncated, shown)
            trajectories.append(
                Trajectory(
                    prompt,
                    done.tokens,
                    done.log_probs,
                    routes=done.routes,
                    truncated=truncated,
                    entropy=done.entropy,
                    answer=answer._replace(group=group),
                )
            )
        return trajectories
