"""Sampled responses, and how they are cut into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rollout:
    """One response as the sampler drew it: token ids, never text tokenised again."""

    prompt: Sequence[int]
    tokens: Sequence[int]
    sampler_log_probs: Tensor | Sequence[float]
    advantage: float = 0.0
    routes: Tensor | None = None
    """The sampler's experts, for the learner to replay."""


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


class MicroBatch:
    """Rollouts with the tensors that the loss needs, on the learner's device."""

    def __init__(self, rollouts: Sequence[Rollout], device: torch.device) -> None:
        self.rollouts = rollouts
        self.prompts = [rollout.prompt for rollout in rollouts]
        self.responses = [rollout.tokens for rollout in rollouts]
        self.sampler_log_probs = torch.cat(
            [torch.as_tensor(r.sampler_log_probs, dtype=torch.float32) for r in rollouts]
        ).to(device)
        self.advantages = torch.tensor([float(r.advantage) for r in rollouts], device=device)
        # The mask comes from lengths alone: a response may hold any id, the pad id too.
        lengths = torch.tensor([len(response) for response in self.responses])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        self._positions = mask.flatten().nonzero().flatten().to(device)
        self.mask = mask.to(device)
        self.old_log_probs = self.sampler_log_probs
        """The learner's before the rollout's first update. The sampler's stand in until then."""

    def pad(self, per_token: Tensor) -> Tensor:
        """One value for each response token, laid out as [responses, tokens]."""
        padded = per_token.new_zeros(self.mask.numel()).index_copy(0, self._positions, per_token)
        return padded.view_as(self.mask)
