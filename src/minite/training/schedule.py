"""The order of a step's passes.

TRIAGE divides its policy term by the sum of the gate's weights, which is known only once every
response with a negative advantage has been scored. A backward pass need not wait for it if its loss
has no other term, as its gradient can be rescaled afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from minite.rollout.batches import Rollout
from minite.training.balance import count_tokens, deal

Round = Sequence[Sequence[Rollout]]
"""The micro-batches that run together, one for each rank. Some may be empty."""

# About the time of a forward pass without gradients, over that of a forward and a backward pass.
_FORWARD_SHARE = 0.2
# A pass goes over all weights and gradients, which takes about as long as this many tokens.
_PASS_TOKENS = 128


@dataclass(frozen=True)
class Schedule:
    """Rounds of forward and backward passes, in the order of these fields."""

    early: Sequence[Round] = ()
    """These run before the divisor is known."""
    ahead: Sequence[Round] = ()
    """The gated responses of `late`, for a forward pass without gradients."""
    pivot: Sequence[Round] = ()
    """At most one round. Its forward pass completes the divisor, and its backward pass uses it."""
    late: Sequence[Round] = ()


def rounds_of(rollouts: Sequence[Rollout], max_tokens: int, num_ranks: int) -> list[Round]:
    return list(zip(*deal(rollouts, max_tokens, num_ranks), strict=True))


def schedule_gated(
    rollouts: Sequence[Rollout],
    has_other_terms: Callable[[Rollout], bool],
    max_tokens: int,
    num_ranks: int,
    may_regroup: bool = True,
) -> Schedule:
    """The cheapest of a few exact ways to learn the divisor in time.

    Sorting responses into early and late ones computes a group's prompt on both sides. Leaving the
    groups whole costs a second forward pass over the gated responses. Without `may_regroup`, for a
    model whose results depend on the batch, that pass takes their whole micro-batches.
    """

    def rounds(members: Sequence[Rollout]) -> list[Round]:
        return rounds_of(members, max_tokens, num_ranks)

    def gated(late: Sequence[Round]) -> list[Round]:
        if may_regroup:
            return rounds([rollout for rollout in _members(late) if rollout.advantage < 0])
        return [each for each in late if any(one.advantage < 0 for one in _members([each]))]

    def sort(members: Sequence[Rollout]) -> tuple[list[Round], list[Round]]:
        early = [rollout for rollout in members if not has_other_terms(rollout)]
        return rounds(early), rounds([rollout for rollout in members if has_other_terms(rollout)])

    def sorted_around(pivot: list[Round]) -> Schedule:
        taken = set(_members(pivot))
        early, late = sort([rollout for rollout in rollouts if rollout not in taken])
        return Schedule(early, gated(late), pivot, late)

    plain = rounds(rollouts)
    whole_groups = Schedule((), gated(plain[1:]), plain[:1], plain[1:])
    # Each side's last round is seldom full. As the pivot, the two may share one pass.
    leftovers = rounds(_members([each for side in sort(rollouts) for each in side[-1:]]))
    return min(whole_groups, sorted_around(plain[:1]), sorted_around(leftovers[:1]), key=_cost)


def _members(rounds: Sequence[Round]) -> list[Rollout]:
    return [rollout for each in rounds for batch in each for rollout in batch]


def _cost(schedule: Schedule) -> float:
    def rows(rounds: Sequence[Round]) -> int:
        return sum(_PASS_TOKENS + max(map(count_tokens, each)) for each in rounds)

    with_gradients = rows([*schedule.early, *schedule.pivot, *schedule.late])
    return with_gradients + _FORWARD_SHARE * rows(schedule.ahead)
