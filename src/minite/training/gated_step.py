"""A step of TRIAGE with a gap, whose passes take an order of their own.

TRIAGE divides its policy term by the sum of the gate's weights, which is known only once every
response with a negative advantage has been scored. A backward pass need not wait for it if its loss
has no other term, as its gradient can be rescaled afterwards.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from minite.rollout.batches import Rollout
from minite.training.balance import count_tokens
from minite.training.batches import MicroBatch
from minite.training.objectives import Divisors, PolicyObjective
from minite.training.passes import Round
from minite.training.step import Step

# About the time of a forward pass without gradients, over that of a forward and a backward pass.
_FORWARD_SHARE = 0.2
# A pass goes over all weights and gradients, which takes about as long as this many tokens.
_PASS_TOKENS = 128


class PassOrder(NamedTuple):
    """Rounds of passes, in the order of these fields."""

    before_divisor: Sequence[Round]
    score_only: Sequence[Round]
    """The gated responses of `after_divisor`, for a forward pass without gradients."""
    completes_divisor: Sequence[Round]
    """At most one round. Its forward pass completes the divisor, and its backward pass uses it."""
    after_divisor: Sequence[Round]


class GatedStep(Step):
    _objective: PolicyObjective

    def _arrange(self, rollouts: Sequence[Rollout]) -> list[MicroBatch]:
        recipe = getattr(self._passes.model, "recipe", None)
        may_regroup = recipe is None or recipe.zero_gap
        self._order = cheapest_order(
            rollouts, self._objective.has_ungated_terms, self._passes.rounds, may_regroup
        )
        self._stages = [self._passes.own(rounds) for rounds in self._order]
        before, _, completing, after = self._stages
        return [*before, *completing, *after]

    def _run_passes(self, divisors: Divisors) -> None:
        """`divisors` are ungated at first: a batch's gap reads as 0 until it is scored."""
        order, passes = self._order, self._passes
        before, score_only, completing, after = self._stages
        num_later = len(order.completes_divisor) + len(order.after_divisor)
        passes.expect(len(order.before_divisor) + num_later)
        for batch in before:
            self._backward(batch, self._forward(batch), divisors)
        passes.catch_up(num_later)
        passes.set_old_log_probs(score_only)
        waiting = [self._forward(batch) for batch in completing]
        if order.completes_divisor:
            self._complete(divisors, [*before, *score_only, *completing])
        for batch in (*completing, *after):
            self._backward(batch, waiting.pop() if waiting else self._forward(batch), divisors)
        passes.catch_up()

    def _complete(self, divisors: Divisors, scored: Sequence[MicroBatch]) -> None:
        """Takes off the token weight what the gate has taken from `scored`."""
        gated = self._divisors(scored)
        divisors.normalizers[0] += gated.normalizers[0] - gated.tokens
        if self._order.before_divisor:  # They were divided by all tokens. The rest must match them.
            self.gradient_scale = divisors.normalizers[0].item() / divisors.tokens
            if "loss" in self._own_sums:
                self._own_sums["loss"] /= self.gradient_scale


def cheapest_order(
    rollouts: Sequence[Rollout],
    has_ungated_terms: Callable[[Rollout], bool],
    rounds: Callable[[Sequence[Rollout]], list[Round]],
    may_regroup: bool = True,
) -> PassOrder:
    """The cheapest of a few exact ways to learn the divisor in time.

    Sorting responses by whether they need it computes a group's prompt on both sides. Leaving the
    groups whole costs a second forward pass over the gated responses. Without `may_regroup`, for a
    model whose results depend on the batch, that pass takes their whole micro-batches.
    """

    def gated(after: Sequence[Round]) -> list[Round]:
        if may_regroup:
            return rounds([rollout for rollout in _members(after) if rollout.advantage < 0])
        return [each for each in after if any(one.advantage < 0 for one in _members([each]))]

    def sort(members: Sequence[Rollout]) -> tuple[list[Round], list[Round]]:
        before = [rollout for rollout in members if not has_ungated_terms(rollout)]
        return rounds(before), rounds(list(filter(has_ungated_terms, members)))

    def sorted_around(completing: list[Round]) -> PassOrder:
        taken = set(_members(completing))
        before, after = sort([rollout for rollout in rollouts if rollout not in taken])
        return PassOrder(before, gated(after), completing, after)

    plain = rounds(rollouts)
    whole_groups = PassOrder((), gated(plain[1:]), plain[:1], plain[1:])
    # Each side's last round is seldom full. The two may share the pass that completes the divisor.
    leftovers = rounds(_members([each for side in sort(rollouts) for each in side[-1:]]))
    return min(whole_groups, sorted_around(plain[:1]), sorted_around(leftovers[:1]), key=_cost)


def _members(rounds: Sequence[Round]) -> list[Rollout]:
    return [rollout for each in rounds for batch in each for rollout in batch]


def _cost(order: PassOrder) -> float:
    def rows(rounds: Sequence[Round]) -> int:
        return sum(_PASS_TOKENS + max(map(count_tokens, each)) for each in rounds)

    with_gradients = rows([*order.before_divisor, *order.completes_divisor, *order.after_divisor])
    return with_gradients + _FORWARD_SHARE * rows(order.score_only)
