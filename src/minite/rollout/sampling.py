"""From examples to trajectories, for training and evaluation alike."""

from collections.abc import Sequence

from minite.data.examples import Example
from minite.data.prompts import Prompts
from minite.engine.sampler import Sampler
from minite.rewards.answers import read_answer
from minite.rollout.environments import Environment
from minite.rollout.episodes import Draws, Episodes
from minite.rollout.stops import Stops
from minite.rollout.trajectory import Trajectory
from minite.support.errors import InputError


def sample(
    sampler: Sampler,
    prompts: Prompts,
    examples: Sequence[Example],
    request_ids: Sequence[int],
    draws: Draws,
    stops: Stops,
    environment: Environment | None = None,
) -> list[Trajectory]:
    """`draws.n` for each example, in order."""
    if environment:
        if (engine := getattr(sampler, "engine", None)) is None:
            raise InputError("this sampler cannot play episodes: it takes only closed batches")
        return Episodes(engine, prompts, examples, request_ids, draws, stops, environment).play()
    encoded = [prompts.encode(example) for example in examples]
    completions = sampler.generate(
        encoded, request_ids=request_ids, stop_tokens=stops.tokens, **draws._asdict()
    )
    trajectories = []
    for index, (done, shown) in enumerate(map(stops.cut, completions)):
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
