"""The demo's task: sums and differences, to be answered in a dozen tokens.

The reward's worker imports this module, so it stays free of torch.
"""

import itertools
import random
import re
from collections.abc import Sequence

HELD_OUT = 200
SETTINGS = (
    "model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.system_prompt=Answer with the number only.",
    "reward=minite.demo:ends_on_the_result",
    "steps=30",
    "save_every=0",
    "keep_checkpoints=1",
    "rollout.prompts=8",
    "rollout.n=8",
    "rollout.max_new_tokens=12",
    "rollout.temperature=0.8",
    "optim.lr=2e-5",
    "eval.every=15",
)


def arithmetic_problems() -> list[dict[str, str]]:
    """Two digits plus or minus one, in a fixed order. Carrying is beyond so small a model."""
    problems = []
    for first, result in itertools.permutations(range(10, 80), 2):
        if first // 10 == result // 10:
            prompt = f"What is {first} {'+' if result > first else '-'} {abs(result - first)}?"
            problems.append({"prompt": prompt, "label": str(result)})
    random.Random(0).shuffle(problems)
    return problems


def ends_on_the_result(
    prompts: Sequence[str], completions: Sequence[str], labels: Sequence[str]
) -> list[float]:
    """1 for a completion whose last number is the label."""
    numbers = (re.findall(r"-?\d+(?:\.\d+)?", completion) for completion in completions)
    return [float(found[-1:] == [label]) for found, label in zip(numbers, labels, strict=True)]
