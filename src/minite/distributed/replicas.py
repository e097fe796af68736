"""Parameters that every rank holds whole, as it does a frozen model's adapters."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from minite.distributed.ranks import Ranks


def sum_over_ranks(gradients: Sequence[Tensor], ranks: Ranks) -> None:
    """In place, in one collective, which leaves the same bits on every rank."""
    if not gradients:
        return
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    ranks.wait()  # The collective would wait too, but not count that as idle.
    dist.all_reduce(flat)
    ranks.traffic["adapter_reduce"] += flat.nbytes
    for gradient, total in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(total.view_as(gradient))
