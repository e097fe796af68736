"""Sampled responses, and how they are cut into batches of so many tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rollout:
    """One response as the sampler drew it: token ids, never text tokenised again."""

    prompt: Sequence[int]
    tokens: Sequence[int]
    sampler_log_probs: Tensor | Sequence[float]
    """One for each sampled token."""
    advantage: float = 0.0
    routes: Tensor | None = None
    """The sampler's experts, for the learner to replay."""
    truncated: bool = False
    sampled: Sequence[bool] | None = None
    """For each token, whether it was sampled and not given by a template or a tool. None is all."""

    @property
    def num_sampled(self) -> int:
        return len(self.tokens) if self.sampled is None else sum(self.sampled)


def split_by_tokens(rollouts: Sequence[Rollout], max_tokens: int) -> list[list[Rollout]]:
    """Packs rollouts into micro-batches of at most `max_tokens`, but at least one rollout.

    The model computes a prompt once for all its responses in a micro-batch. So a prompt counts
    once, and its group is cut only if it is too large for one micro-batch.
    """
    groups: dict[tuple[int, ...], list[Rollout]] = {}
    for rollout in rollouts:
        groups.setdefault(tuple(rollout.prompt), []).append(rollout)

    pieces: list[tuple[int, list[Rollout]]] = []
    for prompt, group in groups.items():
        shared = len(prompt) - 1  # Its last token is a row of each response, whose own last is not.
        for size, piece in _pack([(len(r.tokens), [r]) for r in group], max_tokens - shared):
            pieces.append((shared + size, piece))
    return [batch for _, batch in _pack(pieces, max_tokens)]


def _pack(items: list[tuple[int, list[Rollout]]], room: int) -> list[tuple[int, list[Rollout]]]:
    """First fit, largest first."""
    bins: list[tuple[int, list[Rollout]]] = []
    for size, members in sorted(items, key=lambda item: -item[0]):
        for index, (used, held) in enumerate(bins):
            if used + size <= room:
                bins[index] = (used + size, held + members)
                break
        else:
            bins.append((size, members))
    return bins
