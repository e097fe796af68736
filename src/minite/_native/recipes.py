"""Recipes and back ends: csrc/ops/bindings/format.cpp."""

from typing import NamedTuple

import torch

from minite._native import ops

Policy = dict[str, str]
"""A recipe's fields as they stand in one linear layer. Those left out have their defaults."""
Entries = list[dict[str, str]]
"""A whole recipe, as `Recipe.entries` gives it."""


class Placement(NamedTuple):
    backend: str
    units: str
    """The hardware that runs the GEMM."""


def gap_reason(recipe: Entries) -> str:
    """Raises ValueError for a recipe that is not valid."""
    return ops.gap_reason(recipe)


def policy_for(recipe: Entries, layer_name: str) -> Policy:
    return ops.policy(recipe, layer_name)


def backward_reads_masters(policy: Policy) -> bool:
    return ops.backward_reads_masters(policy)


def name_matches(pattern: str, name: str) -> bool:
    return ops.name_matches(pattern, name)


def backends(device: torch.device) -> list[str]:
    """In the order that `backend=auto` tries them."""
    return ops.backends(device)


def placement(policy: Policy, device: torch.device) -> Placement:
    """Raises ValueError with the reason if no back end runs the policy there."""
    return Placement(*ops.describe(policy, device))


def instruction_sets() -> list[str]:
    return ops.instruction_sets()
