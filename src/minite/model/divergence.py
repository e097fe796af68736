"""KL divergence between two models' next-token distributions, over the whole vocabulary."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minite.model import Model

_BATCH_TOKENS = 2048
_ROWS_AT_ONCE = 64


class Text(NamedTuple):
    """Token ids. Only the responses are scored."""

    prompts: Sequence[Sequence[int]]
    responses: Sequence[Sequence[int]]

    def sequences(self) -> list[list[int]]:
        return [[*prompt, *response] for prompt, response in zip(*self, strict=True)]

    def batches(self, max_tokens: int = _BATCH_TOKENS) -> Iterator["Text"]:
        start = size = 0
        for end, (prompt, response) in enumerate(zip(*self, strict=True)):
            if size and size + len(prompt) + len(response) > max_tokens:
                yield Text(self.prompts[start:end], self.responses[start:end])
                start, size = end, 0
            size += len(prompt) + len(response)
        yield Text(self.prompts[start:], self.responses[start:])


def logits_of(model: Model, text: Text) -> Iterator[Tensor]:
    """Each response's logits. Only one batch of them is held at a time."""
    for batch in text.batches():
        yield from model.logits(*batch)


def divergence(reference: Iterable[Tensor], other: Iterable[Tensor]) -> float:
    """KL(reference || other) in nats, as a mean over all rows of these logits."""
    total, count = 0.0, 0
    for pair in zip(reference, other, strict=True):
        for rows in zip(*(logits.split(_ROWS_AT_ONCE) for logits in pair), strict=True):
            p, q = (logits.log_softmax(1, dtype=torch.float32) for logits in rows)
            total += (p - q).mul_(p.exp_()).sum().item()
            count += len(p)
    return total / max(count, 1)
