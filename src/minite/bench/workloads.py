"""The lengths of a step's prompts and answers. It needs no torch, so other engines share it."""

import json
import math
import random
from pathlib import Path
from typing import NamedTuple

from minite.support.errors import InputError

LONG_TAIL = "long-tail"


class Workload(NamedTuple):
    name: str
    prompt_tokens: int
    groups: list[list[int]]
    """For each prompt, the lengths of its answers. All have as many."""

    @property
    def lengths(self) -> list[int]:
        return [length for group in self.groups for length in group]

    @property
    def warm_up_lengths(self) -> list[int]:
        """Of short answers that pass through the same batch sizes."""
        return [1 + length // 32 for length in self.lengths]


def uniform(
    prompts: int, answers: int, prompt_tokens: int, shortest: int, longest: int
) -> Workload:
    if shortest > longest:
        raise InputError(f"answers cannot be from {shortest} to {longest} tokens long")
    draws = random.Random(0)
    groups = [[draws.randint(shortest, longest) for _ in range(answers)] for _ in range(prompts)]
    name = f"{prompts}x{answers}x{prompt_tokens}+{shortest}-{longest}"
    return Workload(name, prompt_tokens, groups)


def find(name: str) -> Workload:
    """`long-tail`, or the path of a JSON file."""
    return _long_tail() if name == LONG_TAIL else _read(Path(name))


def _long_tail() -> Workload:
    """As in reasoning runs: log-normal and capped, with the answers to one prompt alike."""
    draws, groups = random.Random(3), []
    for _ in range(16):
        median = draws.lognormvariate(math.log(2048), 0.65)
        groups.append([min(round(median * draws.lognormvariate(0, 0.35)), 8192) for _ in range(8)])
    return Workload(LONG_TAIL, 256, groups)


def _read(path: Path) -> Workload:
    try:
        content = json.loads(path.expanduser().read_bytes())
        workload = Workload(path.name, content["prompt_tokens"], content["lengths"])
        counts = [workload.prompt_tokens, *workload.lengths]
        sizes = set(map(len, workload.groups))
        if len(sizes) == 1 and 0 not in sizes and all(type(n) is int and n > 0 for n in counts):
            return workload
    except OSError as error:
        raise InputError(f"cannot read the workload {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(
        f'the workload {path} must be JSON such as {{"prompt_tokens": 256, "lengths": '
        "[[90, 700], [35, 41]]}, with positive numbers and as many answers for each prompt"
    )
