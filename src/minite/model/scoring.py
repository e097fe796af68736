"""The passes that score given tokens with a model's packed weights."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minite._native.model import ScoringPass
from minite.model.experts import RoutingTally, join_routes, route_lengths
from minite.model.weights import Weights
from minite.support.errors import InputError

TokenLists = Iterable[Iterable[int]]


class Scores(NamedTuple):
    """For each response, a float32 tensor with one value for each token."""

    log_probs: list[Tensor]
    entropy: list[Tensor]
    """In nats. It has a gradient only if that was asked for."""


class Scorer(Weights):
    """The forward passes of a `Model`. The sampler has its own."""

    recompute = False
    keep_attention = False
    _tally: RoutingTally | None = None

    def log_probs(
        self,
        prompts: TokenLists,
        responses: TokenLists,
        temperature: float = 1.0,
        *,
        routes: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """For each response, the log-prob of each token after its prompt, with gradients.

        All sequences run as one batch, in which equal prompts are computed once. With `routes`, as
        a sampler or `self.routes` gives them, tokens go to those experts whatever the routers say.
        """
        return self.score(prompts, responses, temperature, routes=routes).log_probs

    def score(
        self,
        prompts: TokenLists,
        responses: TokenLists,
        temperature: float = 1.0,
        *,
        routes: Sequence[Tensor] | None = None,
        entropy_gradient: bool = False,
    ) -> Scores:
        """`log_probs`, with the entropy of the distribution behind each.

        `entropy_gradient` makes the head's backward pass slower, and changes no value.
        """
        prompts, responses = token_lists("prompt", prompts), token_lists("response", responses)
        lengths = [len(response) for response in responses]
        columns = self(prompts, responses, float(temperature), routes, bool(entropy_gradient))
        return Scores(*(list(column.split(lengths)) if lengths else [] for column in columns))

    def forward(
        self,
        prompts: list[list[int]],
        responses: list[list[int]],
        temperature: float = 1.0,
        routes: Sequence[Tensor] | None = None,
        entropy_gradient: bool = False,
        *,
        before_head: bool = False,
    ) -> list[Tensor]:
        """The log-probs and entropies of all response tokens, flat; or else the head's input."""
        scoring = ScoringPass(
            self.packed(),
            prompts,
            responses,
            temperature=temperature,
            recompute=self.recompute,
            keep_attention=self.keep_attention,
        )
        if not scoring.num_scored():
            tracked = self.has_masters and torch.is_grad_enabled()
            flags = tracked, tracked and entropy_gradient
            return [torch.zeros(0, device=self.device, requires_grad=flag) for flag in flags]
        if routes is not None:
            sizes = route_lengths(prompts, responses), self._num_sparse(), self.config.top_k
            scoring.replay(join_routes(routes, *sizes).to(self.device))
        x, addend = self._run_layers(scoring)
        if before_head:
            return [scoring.states(x, addend, self._block_masters(-1))]
        columns = scoring.head(
            x, addend, self._block_masters(-1), entropy_gradient=entropy_gradient
        )
        if self.config.sparse_layers:
            if self._tally is None or self._tally.load.device != self.device:
                self._tally = RoutingTally(self._num_sparse(), self.config.num_experts, self.device)
            self._tally.add(*scoring.scored_choices())
        return columns

    @torch.no_grad()
    def routes(self, prompts: TokenLists, responses: TokenLists) -> list[Tensor]:
        """For each response, the experts of every token of its prompt and itself but the last.

        Each is int32 [tokens, layers of experts, top_k], by falling weight.
        """
        prompts, responses = token_lists("prompt", prompts), token_lists("response", responses)
        choices = torch.zeros(self._num_sparse(), 0, self.config.top_k, dtype=torch.int32)
        scoring = ScoringPass(self.packed(), prompts, responses)
        if scoring.num_scored():
            self._run_layers(scoring)
            choices = scoring.choices()
        return list(choices.transpose(0, 1).split(route_lengths(prompts, responses)))

    def routing_statistics(self) -> dict[str, float]:
        """Figures on the response tokens scored since the last call. Empty without experts.

        `expert_load_max` is the busiest expert's tokens over its layer's mean. Under replay,
        `rerouted_share` is how often a router would have sent a token to other experts.
        """
        tally, self._tally = self._tally, None
        return tally.summary() if tally else {}

    @torch.no_grad()
    def logits(self, prompts: TokenLists, responses: TokenLists) -> list[Tensor]:
        """For each response, the BF16 logits [tokens, vocabulary] behind its tokens.

        They have no gradient. Unlike `log_probs`, this holds all of them at once.
        """
        prompts, responses = token_lists("prompt", prompts), token_lists("response", responses)
        scoring = ScoringPass(self.packed(), prompts, responses)
        if not scoring.num_scored():
            empty = torch.zeros(0, self.config.vocab_size, dtype=torch.bfloat16, device=self.device)
            return [empty] * len(responses)
        return list(scoring.logits(*self._run_layers(scoring)).split(list(map(len, responses))))

    def final_states(self, prompts: TokenLists, responses: TokenLists) -> Tensor:
        """The head's input for all response tokens, float32 [tokens, hidden], with gradients."""
        prompts, responses = token_lists("prompt", prompts), token_lists("response", responses)
        return self(prompts, responses, before_head=True)[0].float()

    def _run_layers(self, scoring: ScoringPass) -> tuple[Tensor, Tensor]:
        x, addend = scoring.embed(self._block_masters(0)), None
        for layer in self.model.layers:
            x, addend = layer(scoring, x, addend)
        assert addend is not None
        return x, addend

    def _num_sparse(self) -> int:
        if not self.config.sparse_layers:
            raise InputError("routes need a model with experts, and this one has none")
        return len(self.config.sparse_layers)


def token_lists(kind: str, lists: Any) -> list[list[int]]:
    def tokens(row: Sequence[int] | Tensor) -> list[int]:
        ids = list(map(operator.index, row.tolist() if isinstance(row, Tensor) else row))
        if ids and not -(2**63) <= min(ids) <= max(ids) < 2**63:
            raise TypeError
        return ids

    try:
        return [tokens(row) for row in lists]
    except TypeError:
        raise InputError(f"each {kind} must be a list of token ids, got {lists!r:.80}") from None
