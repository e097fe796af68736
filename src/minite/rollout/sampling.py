"""From examples to trajectories, for training and evaluation alike."""

from collections.abc import Callable, Sequence
from typing import Any

from minite.data.examples import Example
from minite.data.prompts import Prompts
from minite.engine.engine import Completion, Engine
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
        on_step: Callable[[dict[int, Trajectory]], object] = lambda _: None,
    ) -> list[Trajectory]:
        """`draws.n` for each example, in order. The KV cache is then freed.

        Between bursts of sampling, `on_step` gets those that have just ended, by their places.
        """
        if self._engine and self._environment:
            arguments = prompts, examples, request_ids, draws, self._stops, self._environment
            trajectories = Episodes(self._engine, *arguments).play(on_step)
        else:
            trajectories = self._answer(prompts, examples, request_ids, draws, on_step)
        (self._engine or self._sampler).release()
        return trajectories

    def _answer(
        self,
        prompts: Prompts,
        examples: Sequence[Example],
        request_ids: Sequence[int],
        draws: Draws,
        on_step: Callable[[dict[int, Trajectory]], object],
    ) -> list[Trajectory]:
        encoded = [prompts.encode(example) for example in examples]
        trajectories: dict[int, Trajectory] = {}

        def read(group: int, completion: Completion) -> Trajectory:
            done, shown = self._stops.cut(completion)
            prompt, truncated = encoded[group], done.finish_reason == "length"
            answer = read_answer(prompts, examples[group], prompt, done.tokens, truncated, shown)
            return Trajectory(
                prompt,
                done.tokens,
                done.log_probs,
                routes=done.routes,
                truncated=truncated,
                entropy=done.entropy,
                answer=answer._replace(group=group),
            )

        def take(completions: list[tuple[int, Completion]]) -> None:
            ended = {place: read(place // draws.n, done) for place, done in completions}
            trajectories.update(ended)
            on_step(ended)

        options = self._stops.arguments | draws._asdict()
        self._sampler.generate(encoded, request_ids=request_ids, on_step=take, **options)
        return [trajectories[place] for place in range(len(trajectories))]
