"""Finds the first layer, operation and token at which two traces differ."""

import re
from dataclasses import dataclass

import torch

from minite.diagnosis.traces import Trace


@dataclass(frozen=True)
class Difference:
    layer: int | None
    operation: str
    position: int
    """Of the token that went in, counted from 0 at the start of the prompt."""
    relative_error: float
    """The norm of the token's difference, over that of its values on the second path."""
    max_abs: float
    differing_values: int
    values: int

    def __str__(self) -> str:
        place = self.operation if self.layer is None else f"layer {self.layer}, {self.operation}"
        return (
            f"{place}, token {self.position}: {self.differing_values} of {self.values} values "
            f"differ, by up to {self.max_abs:.3g} (relative error {self.relative_error:.3g})"
        )


def first_difference(first: Trace, second: Trace, tolerance: float = 0.0) -> Difference | None:
    """Compares what both traces hold. `tolerance` is the relative error that a token may have."""
    for name, rows in first.items():
        positions = sorted(rows.keys() & second.get(name, {}).keys())
        if not positions:
            continue
        ours, theirs = (
            torch.stack([t[name][p] for p in positions]).double() for t in (first, second)
        )
        gaps = (ours - theirs).abs()
        # A log-prob is a logarithm already, so its difference is the relative error.
        sizes = 1.0 if name == "log_probs" else theirs.norm(dim=1).clamp_min(1e-30)
        errors = gaps.norm(dim=1) / sizes
        beyond = (~(errors <= tolerance)).nonzero()
        if len(beyond):
            row = int(beyond[0])
            in_layer = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
            return Difference(
                layer=int(in_layer[1]) if in_layer else None,
                operation=in_layer[2] if in_layer else name,
                position=positions[row],
                relative_error=float(errors[row]),
                max_abs=float(gaps[row].max()),
                differing_values=int(gaps[row].count_nonzero()),
                values=gaps.shape[1],
            )
    return None
