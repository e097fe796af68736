"""One forward and backward pass's worth of rollouts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from minite.rollout.batches import Rollout


class MicroBatch:
    """Rollouts with the tensors that the loss needs, on the learner's device."""

    def __init__(self, rollouts: Sequence[Rollout], device: torch.device) -> None:
        self.rollouts = rollouts
        self.prompts = [rollout.prompt for rollout in rollouts]
        self.responses = [rollout.tokens for rollout in rollouts]
        self.sampler_log_probs = torch.cat(
            [torch.as_tensor(r.sampler_log_probs, dtype=torch.float32) for r in rollouts]
        ).to(device)
        self.num_tokens = len(self.sampler_log_probs)
        self.advantages = torch.tensor([float(r.advantage) for r in rollouts], device=device)
        # The mask comes from lengths alone: a response may hold any id, the pad id too.
        lengths = torch.tensor([rollout.num_sampled for rollout in rollouts])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        self._positions = mask.flatten().nonzero().flatten().to(device)
        self.mask = mask.to(device)
        self.old_log_probs = self.sampler_log_probs
        """The learner's before the rollout's first update. The sampler's stand in until then."""
        self._sampled = None
        if any(rollout.sampled is not None for rollout in rollouts):
            flags = [flag for r in rollouts for flag in r.sampled or [True] * len(r.tokens)]
            self._sampled = torch.tensor(flags).nonzero().flatten().to(device)

    def of_sampled(self, rows: Sequence[Tensor]) -> Tensor:
        """Of a model's values for each response, those of the sampled tokens, end to end.

        Every loss and figure starts from these, so that none ever sees a given token.
        """
        values = torch.cat(list(rows))
        return values if self._sampled is None else values[self._sampled]

    def pad(self, per_token: Tensor) -> Tensor:
        """One value for each sampled token, laid out as [responses, tokens]."""
        padded = per_token.new_zeros(self.mask.numel()).index_copy(0, self._positions, per_token)
        return padded.view_as(self.mask)
