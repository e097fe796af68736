"""Makes the tables by which every sync rounds weights for the error in their layer's output.

docs/warm-start.md derives them, and csrc/format/feedback.h gives their layout.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from minite.distributed.ranks import Ranks
from minite.model import Model
from minite.model.divergence import Text
from minite.model.layouts import BLOCK_SIZE
from minite.ptq.survey import gemm_inputs, of_all_ranks

RANK = 256
# A share of the mean moment that each channel gains, for inputs unlike those of the text.
_DAMPING = 0.03


def fit_rounding(model: Model, text: Text, ranks: Ranks | None = None) -> None:
    """Gives `model` a table for each GEMM, from its inputs on `text`, and syncs it."""
    ranks = ranks or Ranks(model.device)
    moments: dict[str, Tensor] = {}
    for weight, values, gradients in gemm_inputs(model, text, ranks):
        if weight not in moments:
            moments[weight] = values.new_zeros(values.shape[1], values.shape[1])
        # The KL weighs a token by the square of this weight, but a few would then decide all.
        weighted = values * gradients.norm(dim=1, keepdim=True).sqrt()
        moments[weight].addmm_(weighted.T, weighted)
    own = {weight: rounding_table(moments.pop(weight)) for weight in list(moments)}
    model.rounding = of_all_ranks(own, ranks)
    model.sync()


def rounding_table(moments: Tensor, rank: int = RANK) -> Tensor:
    """BF16 [k, 2 * rank + 16], for inputs whose second moments are `moments`, [k, k]."""
    moments = (moments / moments.diagonal().mean()).nan_to_num_(0.0)
    moments.diagonal().add_(_DAMPING)
    diagonal, factors = _diagonal_plus_low_rank(moments, rank)
    d = diagonal.double().view(-1, BLOCK_SIZE)
    u = factors.double().view(-1, BLOCK_SIZE, rank)

    # The running sums z cost zᵀ P z, once all later blocks have made up for what they can.
    own = u.mT @ (u / d[..., None])
    later = own.flip(0).cumsum(0).flip(0) - own
    u_p = _solve(later + torch.eye(rank, device=u.device), u.mT).mT
    block_costs = torch.diag_embed(d) + u_p @ u.mT
    gains = _solve(block_costs, u_p)

    # Factored from the last column to the first, so that each depends on those before it alone.
    root = torch.linalg.cholesky(block_costs.flip(1, 2)).flip(1, 2).mT
    sizes = root.diagonal(dim1=1, dim2=2)
    neighbours = (root / sizes[..., None]).tril(-1) + torch.diag_embed(sizes.square())
    return torch.cat([u, gains, neighbours], 2).flatten(0, 1).bfloat16()


def _solve(positive: Tensor, right: Tensor) -> Tensor:
    """By Cholesky: torch's batched LU fails on the CPU once the number of threads has been set."""
    return torch.cholesky_solve(right, torch.linalg.cholesky(positive))


def _diagonal_plus_low_rank(moments: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """d and U with moments ≈ diag(d) + U Uᵀ, by factor analysis."""
    total, size = moments.diagonal(), len(moments)
    used = min(rank, size // 2)
    draws = torch.Generator().manual_seed(0)
    basis = torch.randn(size, used + used // 4, generator=draws).to(moments.device)
    diagonal = total
    for _ in range(2):
        scale = diagonal.sqrt()[:, None]
        for _ in range(3):
            basis = torch.linalg.qr(moments @ (basis / scale) / scale).Q
        values, vectors = torch.linalg.eigh((basis / scale).T @ moments @ (basis / scale))
        rest = ((total / diagonal).sum() - values[-used:].sum()) / (size - used)
        factors = scale * (basis @ vectors[:, -used:]) * (values[-used:] - rest).clamp_min(0).sqrt()
        diagonal = (total - factors.square().sum(1)).clamp_min(_DAMPING)
    return diagonal, pad(factors, (0, rank - used))
