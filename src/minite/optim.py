"""Fused AdamW with gradient clipping, a guard against NaN, and optional offload of its state."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from minite.distributed.ranks import Ranks
from minite.distributed.shards import local
from minite.support.errors import InputError


@dataclass(frozen=True)
class OptimOptions:
    lr: float = 1e-6
    warmup_steps: int = 0
    beta1: float = 0.9
    beta2: float = 0.98
    eps: float = 1e-8
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    offload: bool = False

    def __post_init__(self) -> None:
        for name in ("lr", "warmup_steps", "weight_decay", "max_grad_norm"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"optim.{name} must be 0 or more, got {getattr(self, name)}")
        for name in ("beta1", "beta2"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"optim.{name} must be in [0, 1), got {getattr(self, name)}")
        if not self.eps > 0:
            raise InputError(f"optim.eps must be positive, got {self.eps}")


class ClippedAdamW(torch.optim.Optimizer):
    """AdamW that clips inside the fused kernel, so that clipping needs no pass of its own.

    With `offload`, the two moments live in pinned host memory and visit the GPU one parameter at a
    time. The weights come out the same either way. Of sharded parameters, each of `ranks` keeps and
    steps its own rows.
    """

    def __init__(
        self, parameters: Iterable[Tensor], options: OptimOptions, ranks: Ranks | None = None
    ) -> None:
        super().__init__(parameters, {})
        self._ranks = ranks or Ranks(torch.device("cpu"))
        self.options = options
        self.num_updates = 0

    def moments(self, parameter: Tensor) -> dict[str, Tensor]:
        """The parameter's running means, made on first use."""
        state = self.state[parameter]
        if not state:
            on_host = self.options.offload and parameter.is_cuda
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = torch.zeros(
                    local(parameter).shape,
                    device="cpu" if on_host else parameter.device,
                    pin_memory=on_host,
                )
        return state

    @torch.no_grad()
    def step(self, scale: float = 1.0) -> float:  # type: ignore[override]
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes.

        The gradient is the parameters' `.grad` divided by `scale`.
        """
        gradients = {p: local(p.grad) for p in self.param_groups[0]["params"] if p.grad is not None}
        own_norm = torch.nn.utils.get_total_norm(gradients.values()).item()
        norm = math.hypot(*self._ranks.gather(own_norm)) / scale
        if not gradients or not math.isfinite(norm):
            return norm
        limit = self.options.max_grad_norm
        divisor = scale * (norm / limit if 0 < limit < norm else 1.0)
        if self.options.offload:
            for parameter, gradient in gradients.items():
                self._apply({parameter: gradient}, divisor)
        else:
            self._apply(gradients, divisor)
        self.num_updates += 1
        return norm

    def _apply(self, gradients: dict[Tensor, Tensor], divisor: float) -> None:
        options = self.options
        parameters = list(gradients)
        device = parameters[0].device
        stored = [self.moments(p)[name] for name in ("exp_avg", "exp_avg_sq") for p in parameters]
        moments = [moment.to(device, non_blocking=True) for moment in stored]
        # `adamw` counts each of these up by one before it uses them.
        steps = torch.full((len(parameters),), float(self.num_updates), device=device)
        adamw(
            list(map(local, parameters)),
            list(gradients.values()),
            moments[: len(parameters)],
            moments[len(parameters) :],
            [],
            list(steps.unbind()),
            fused=True,
            grad_scale=None if divisor == 1 else torch.full((), divisor, device=device),
            amsgrad=False,
            beta1=options.beta1,
            beta2=options.beta2,
            lr=options.lr * min(1.0, (self.num_updates + 1) / (options.warmup_steps + 1)),
            weight_decay=options.weight_decay,
            eps=options.eps,
            maximize=False,
        )
        for home, moment in zip(stored, moments, strict=True):
            if moment is not home:
                home.copy_(moment, non_blocking=True)
