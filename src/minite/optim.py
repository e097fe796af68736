"""Fused AdamW with gradient clipping, a guard against NaN, and optional offload of its state."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import cycle
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from minite.distributed.ranks import Ranks
from minite.distributed.replicas import sum_over_ranks
from minite.distributed.shards import local
from minite.quant import moments
from minite.quant.staleness import is_sharded
from minite.support.errors import InputError
from minite.support.options import section, setting

# Moments that are stored in bytes or on the host are in FP32 for so many values at a time.
_PIECE_VALUES = 1 << 24
_OFFLOAD_STREAMS = 3


@section("optim")
class OptimOptions:
    lr: float = setting(1e-6, "The learning rate after the warm-up", ge=0, lt=math.inf)
    warmup_steps: int = setting(0, "Steps over which the rate rises linearly", ge=0)
    beta1: float = setting(0.9, "AdamW's decay of the first moment", ge=0, lt=1)
    beta2: float = setting(0.98, "AdamW's decay of the second moment", ge=0, lt=1)
    eps: float = setting(1e-8, "Added to AdamW's divisor", gt=0, lt=math.inf)
    weight_decay: float = setting(0.1, "Decoupled weight decay", ge=0, lt=math.inf)
    max_grad_norm: float = setting(1.0, "Clips the gradient. 0 is off", ge=0, lt=math.inf)
    offload: bool = setting(False, "Keep AdamW's moments in pinned host memory")
    schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the rate falls after the warm-up"
    )
    min_lr: float = setting(0.0, "The floor that it falls to", ge=0, lt=math.inf)
    total_steps: int | None = setting(
        None, "Optimiser steps until the floor, warm-up included. By default the run's", ge=1
    )
    decay_norms_and_biases: bool = setting(True, "Weight decay acts on norms and biases too")
    moments: Literal["fp32", "int8"] = setting(
        "fp32", "How AdamW's moments are stored. `int8` takes about a quarter of the memory"
    )
    reduce: Literal["fp32", "bf16"] = setting(
        "fp32", "The type in which ranks sum a sharded model's gradients. `bf16` halves the bytes"
    )

    def __post_init__(self) -> None:
        if self.min_lr > self.lr:
            raise InputError(f"optim.min_lr ({self.min_lr:g}) is above optim.lr ({self.lr:g})")

    def lr_after(self, num_steps: int) -> float:
        """The rate of the step that follows so many."""
        if self.schedule == "constant" or num_steps <= self.warmup_steps:
            return self.lr * min(1.0, (num_steps + 1) / (self.warmup_steps + 1))
        if self.total_steps is None:
            raise InputError(f"optim.schedule={self.schedule} needs optim.total_steps")
        done = min(
            (num_steps - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1), 1
        )
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + (self.lr - self.min_lr) * left


class _Piece(NamedTuple):
    """Some rows of a parameter."""

    values: Tensor
    gradient: Tensor
    stored: moments.Moments


@cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Made once, because torch keeps cached memory for each stream that it has seen."""
    return [torch.cuda.Stream(device) for _ in range(_OFFLOAD_STREAMS)]


class ClippedAdamW(torch.optim.Optimizer):
    """AdamW that clips inside the fused kernel, so that clipping needs no pass of its own.

    With `offload`, the two moments live in pinned host memory and visit the GPU a few pieces at a
    time. The weights come out the same either way. Of sharded parameters, each of `ranks` keeps and
    steps its own rows. If none is sharded, `step` sums the ranks' gradients, and all step alike.
    """

    def __init__(
        self, parameters: Iterable[Tensor], options: OptimOptions, ranks: Ranks | None = None
    ) -> None:
        super().__init__(parameters, {})
        self._ranks = ranks or Ranks(torch.device("cpu"))
        self._are_replicas = self._ranks.size > 1 and not any(
            map(is_sharded, self.param_groups[0]["params"])
        )
        self.options = options
        self.num_updates = 0
        self._has_stepped = False

    @property
    def lr(self) -> float:
        """The rate of the next step."""
        return self.options.lr_after(self.num_updates)

    def moments(self, parameter: Tensor) -> dict[str, Tensor]:
        """The parameter's running means, made on first use."""
        state = self.state[parameter]
        if not state:
            on_host = self.options.offload and parameter.is_cuda
            device = torch.device("cpu") if on_host else parameter.device
            layout = moments.layout(local(parameter).shape, self.options.moments == "int8")
            for kind, (shape, dtype) in layout.items():
                state[kind] = torch.zeros(shape, dtype=dtype, device=device, pin_memory=on_host)
        return state

    def settle(self) -> None:
        """To be called before a step's backward passes. It acts until the first step, on a GPU.

        The moments and cuBLAS's workspaces last. Were they made inside the freed blocks of a KV
        cache or of activations, later caches would find the free memory cut into pieces.
        """
        trained = [p for p in self.param_groups[0]["params"] if p.requires_grad and p.is_cuda]
        if trained and not self._has_stepped:
            torch.cuda.empty_cache()
            for parameter in trained:
                self.moments(parameter)

    @torch.no_grad()
    def step(self, scale: float = 1.0) -> float:  # type: ignore[override]
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes.

        The gradient is the parameters' `.grad` divided by `scale`.
        """
        gradients = {p: local(p.grad) for p in self.param_groups[0]["params"] if p.grad is not None}
        if self._are_replicas:
            sum_over_ranks(list(gradients.values()), self._ranks)
        own_norm = torch.nn.utils.get_total_norm(gradients.values()).item()
        norms = self._ranks.gather(own_norm)
        norm = (norms[0] if self._are_replicas else math.hypot(*norms)) / scale
        if not gradients or not math.isfinite(norm):
            return norm
        limit = self.options.max_grad_norm
        divisor = scale * (norm / limit if 0 < limit < norm else 1.0)
        by_decay: dict[float, list[_Piece]] = {}
        for parameter, gradient in gradients.items():
            decays = self.options.decay_norms_and_biases or parameter.dim() > 1
            pieces = by_decay.setdefault(self.options.weight_decay * decays, [])
            pieces += self._cut(_Piece(local(parameter), gradient, self.moments(parameter)))
        for decay, alike in by_decay.items():
            if self._in_place:
                self._apply(alike, divisor, decay)
            elif self.options.offload and alike[0].values.is_cuda:
                self._apply_on_streams(alike, divisor, decay)
            else:
                for piece in alike:
                    self._apply([piece], divisor, decay)
        self.num_updates += 1
        self._has_stepped = True
        return norm

    @property
    def _in_place(self) -> bool:
        return self.options.moments == "fp32" and not self.options.offload

    def _apply_on_streams(self, pieces: Sequence[_Piece], divisor: float, decay: float) -> None:
        """One piece's moments go back to the host while another's arrive."""
        device = pieces[0].values.device
        own, streams = torch.cuda.current_stream(device), _side_streams(device)
        for stream in streams:
            stream.wait_stream(own)
        for piece, stream in zip(pieces, cycle(streams)):
            with torch.cuda.stream(stream):
                self._apply([piece], divisor, decay)
        for stream in streams:
            own.wait_stream(stream)

    def _cut(self, whole: _Piece) -> list[_Piece]:
        if self._in_place or whole.values.numel() <= _PIECE_VALUES:
            return [whole]
        step = max(_PIECE_VALUES // whole.values.shape[1:].numel(), 1)
        return [
            _Piece(whole.values[r], whole.gradient[r], {k: x[r] for k, x in whole.stored.items()})
            for r in (slice(start, start + step) for start in range(0, len(whole.values), step))
        ]

    def _apply(self, pieces: Sequence[_Piece], divisor: float, decay: float) -> None:
        options, device = self.options, pieces[0].values.device
        pairs = [moments.read(piece.stored, device) for piece in pieces]
        # `adamw` counts each of these up by one before it uses them.
        steps = torch.full((len(pieces),), float(self.num_updates), device=device)
        adamw(
            [piece.values for piece in pieces],
            [piece.gradient for piece in pieces],
            [first for first, _ in pairs],
            [second for _, second in pairs],
            [],
            list(steps.unbind()),
            fused=True,
            grad_scale=None if divisor == 1 else torch.full((), divisor, device=device),
            amsgrad=False,
            beta1=options.beta1,
            beta2=options.beta2,
            lr=self.lr,
            weight_decay=decay,
            eps=options.eps,
            maximize=False,
        )
        for piece, pair in zip(pieces, pairs, strict=True):
            moments.write(piece.stored, pair, self.num_updates)
