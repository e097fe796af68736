"""Samples answers to examples, and saves them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minite.data.prompts import Prompts
from minite.engine.sampler import Sampler
from minite.model import Model
from minite.rewards.answers import Answer
from minite.rollout.environments import Environment
from minite.rollout.episodes import Draws
from minite.rollout.sampling import Actor
from minite.rollout.stops import Stops
from minite.support.atomic import replacing
from minite.support.errors import InputError
from minite.support.json_values import json_safe
from minite.training.config import MAX_ANSWERS


@dataclass(frozen=True)
class Sampling:
    samples: int = 1
    max_new_tokens: int = 1024
    temperature: float | None = None
    """By default 0 for one sample, and 1 for more."""
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop_tokens: Sequence[int | str] = ()
    environment: Environment | None = None


def sample_answers(
    model: Model, prompts: Prompts, encoded: Sequence[Sequence[int]], sampling: Sampling
) -> list[Answer]:
    """`sampling.samples` answers to each of the first examples, whose tokens are `encoded`."""
    n, stops = sampling.samples, Stops(prompts, sampling.stop_tokens)
    if n > 1 and n * len(encoded) > MAX_ANSWERS:
        raise InputError(
            f"{n:,} answers to each of {len(encoded):,} prompts are more than {MAX_ANSWERS:,}. "
            "Lower --samples or --limit."
        )
    temperature = float(n > 1) if sampling.temperature is None else sampling.temperature
    draws = Draws(
        n, sampling.max_new_tokens, temperature, sampling.top_p, sampling.top_k, sampling.seed
    )
    examples, ids = prompts.examples[: len(encoded)], range(len(encoded))
    drawn = Actor(Sampler(model), stops, sampling.environment).sample(prompts, examples, ids, draws)
    return [one.answer for one in drawn]


def answers_file(out: str, inputs: Iterable[str]) -> Path:
    """Checked before any sampling, so that no work is lost to a mistyped path."""
    file = Path(out).expanduser().resolve()
    if file.exists() and not file.is_file():
        raise InputError(f"--out {out} is not a file. Give a name such as answers.jsonl.")
    if file in (Path(path).expanduser().resolve() for path in inputs):
        raise InputError(f"--out {out} would overwrite the prompts. Choose another name.")
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def as_line(record: dict[str, Any]) -> str:
    return json.dumps(json_safe(record), default=str)


def save_answers(file: Path, records: Iterable[dict[str, Any]]) -> None:
    with replacing(file) as draft, draft.open("w") as lines:
        lines.writelines(f"{as_line(record)}\n" for record in records)
