"""Trains a quantised model towards its own BF16 self, on the whole next-token distribution."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from minite.model import Model
from minite.model.divergence import Text
from minite.optim import ClippedAdamW, OptimOptions
from minite.support.errors import InputError

_ROWS_AT_ONCE = 256


def distill(
    student: Model, teacher: Model, batches: Iterable[Text], steps: int, lr: float
) -> Iterator[float]:
    """Takes one step on each batch, and yields its KL(teacher || student) before the step.

    Both must have the same head, which stays as it is, and so do the embeddings. The learning rate
    falls in a straight line over `steps`.
    """
    head = student.lm_head.weight.detach().bfloat16()
    head = head if head.is_cuda else head.float()
    frozen = [student.model.embed_tokens.weight, student.lm_head.weight]
    trained = [p for p in student.parameters() if all(p is not other for other in frozen)]
    optimizer = ClippedAdamW(trained, OptimOptions())
    for step, batch in zip(range(steps), batches, strict=False):
        optimizer.options = OptimOptions(lr=lr * (1 - step / steps), weight_decay=0)
        tokens, total = sum(map(len, batch.responses)), 0.0
        for piece in batch.batches():
            with torch.no_grad():
                wanted = teacher.final_states(*piece)
            states = student.final_states(*piece)
            kl, gradient = _divergence_and_gradient(wanted, states.detach(), head)
            states.backward(gradient / tokens)
            total += kl
        if not math.isfinite(optimizer.step() + total):
            raise InputError(f"distillation diverged at step {step + 1}: lower the learning rate")
        student.zero_grad()
        yield total / tokens


def _divergence_and_gradient(wanted: Tensor, states: Tensor, head: Tensor) -> tuple[float, Tensor]:
    """Summed over rows. Only a few rows' logits exist at a time."""
    total, gradients = states.new_zeros(()), []
    for pair in zip(wanted.split(_ROWS_AT_ONCE), states.split(_ROWS_AT_ONCE), strict=True):
        log_p, log_q = ((x.to(head.dtype) @ head.T).float().log_softmax(1) for x in pair)
        p = log_p.exp()
        total += log_p.sub_(log_q).mul_(p).sum()
        gradients.append((log_q.exp_().sub_(p).to(head.dtype) @ head).float())
    return total.item(), torch.cat(gradients)
