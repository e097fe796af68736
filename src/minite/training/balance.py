"""Shares an update's rollouts among the ranks, so that they work in step."""

import heapq
from collections.abc import Sequence

from minite.rollout.batches import Rollout, split_by_tokens


def count_tokens(rollouts: Sequence[Rollout]) -> int:
    """The rows of one forward pass, which computes a shared prompt once."""
    prompts = {tuple(rollout.prompt) for rollout in rollouts}
    return sum(map(len, prompts)) + sum(len(rollout.tokens) for rollout in rollouts)


def deal(rollouts: Sequence[Rollout], max_tokens: int, num_ranks: int) -> list[list[list[Rollout]]]:
    """For each rank, its micro-batches. All get as many, and those that run together are alike in
    size, since FSDP2 makes each backward pass wait for the slowest. Some may be empty."""
    if num_ranks == 1:
        return [split_by_tokens(rollouts, max_tokens)]
    total = count_tokens(rollouts)
    rounds = -(-total // (max_tokens * num_ranks))
    while rounds:
        batches = _spread(rollouts, rounds * num_ranks, total)
        if all(len(batch) < 2 or count_tokens(batch) <= max_tokens for batch in batches):
            break
        rounds += 1 + rounds // 16
    else:
        return [[] for _ in range(num_ranks)]
    batches.sort(key=count_tokens, reverse=True)
    by_round = [batches[start : start + num_ranks] for start in range(0, len(batches), num_ranks)]
    # Every other round is dealt backwards, or rank 0 would always get the largest.
    by_round = [each[:: -1 if i % 2 else 1] for i, each in enumerate(by_round) if any(each)]
    return [[each[rank] for each in by_round] for rank in range(num_ranks)]


def _spread(rollouts: Sequence[Rollout], count: int, total: int) -> list[list[Rollout]]:
    """Largest first, each to the emptiest batch. Groups are cut into pieces small enough to even
    the batches out, but no smaller, as each piece computes its prompt again."""
    groups: dict[tuple[int, ...], list[Rollout]] = {}
    for rollout in rollouts:
        groups.setdefault(tuple(rollout.prompt), []).append(rollout)
    limit = total // (4 * count)
    pieces = [piece for group in groups.values() for piece in split_by_tokens(group, limit)]
    batches: list[list[Rollout]] = [[] for _ in range(count)]
    emptiest = [(0, index) for index in range(count)]
    for piece in sorted(pieces, key=count_tokens, reverse=True):
        size, index = emptiest[0]
        batches[index] += piece
        heapq.heapreplace(emptiest, (size + count_tokens(piece), index))
    return batches
