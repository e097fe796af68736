"""Mixtures of experts: routes as users see them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minite.support.errors import InputError


def route_lengths(prompts: list[list[int]], responses: list[list[int]]) -> list[int]:
    """The tokens that a pass runs for each response: all of it and its prompt but the last."""
    return [len(p) + len(r) - 1 if r else 0 for p, r in zip(prompts, responses, strict=True)]


def join_routes(routes: Sequence[Any], lengths: list[int], layers: int, top_k: int) -> Tensor:
    """The form that the core takes, int32 [layers, all tokens, top_k]."""
    if len(routes) != len(lengths):
        raise InputError(f"each response needs its routes, got {len(routes)} for {len(lengths)}")
    for index, (route, length) in enumerate(zip(routes, lengths, strict=True)):
        wanted = [length, layers, top_k]
        got = list(route.shape) if isinstance(route, Tensor) else type(route).__name__
        if length and (got != wanted or route.is_floating_point()):
            raise InputError(f"routes {index} must be an integer tensor {wanted}, got {got}")
    used = [route for route, length in zip(routes, lengths, strict=True) if length]
    joined = torch.cat(used)
    narrowed = joined.int()
    # The core checks the range, but a larger id would have wrapped into it by then.
    if joined.element_size() > 4 and len(wrapped := joined[narrowed.long() != joined.long()]):
        raise InputError(f"routes name the expert {wrapped[0].item()}, which the model lacks")
    return narrowed.transpose(0, 1)


class RoutingTally:
    """Counts, on the device, where the tokens that predict a response went."""

    def __init__(self, layers: int, num_experts: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.load = torch.zeros(layers, num_experts, dtype=torch.int64, device=device)
            self._rerouted = torch.zeros((), dtype=torch.int64, device=device)
        self._replayed = 0

    def add(self, own: Tensor, replayed: Tensor | None) -> None:
        used = (own if replayed is None else replayed).flatten(1).long()
        self.load.scatter_add_(1, used, torch.ones_like(used))
        if replayed is not None:
            self._rerouted += (own.sort().values != replayed.sort().values).any(2).sum()
            self._replayed += own.shape[0] * own.shape[1]

    def summary(self) -> dict[str, float]:
        load = self.load.double()
        figures = {
            "expert_load_max": (load.amax(1) / load.mean(1)).max().item(),
            "experts_unused_share": load.eq(0).double().mean().item(),
        }
        if self._replayed:
            figures["rerouted_share"] = self._rerouted.item() / self._replayed
        return figures
