"""Keeping packed weights in step with the master weights that they are made from."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from minite.support.errors import InputError

_watched: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_sharded_steps = 0


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    global _sharded_steps
    groups = optimizer.param_groups
    stepped = [p for group in groups for p in group["params"] if p.grad is not None]
    _sharded_steps += any(map(is_sharded, stepped))
    # Fused optimisers write without counting the write.
    torch.autograd.graph.increment_version([p for p in stepped if id(p) in _watched])


register_optimizer_step_post_hook(_after_optimizer_step)


class PackedModule(nn.Module):
    """A module whose forward pass reads a packed copy of its parameters."""

    _packed_from: list[tuple[int, int, int]] | None = None
    _is_held = False

    def sync(self) -> None:
        """Repacks the weights in place, whether or not they are known to have changed."""
        self._packed_from = None
        self._pack()
        self._mark_fresh()

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Meanwhile the masters may change, and the packed weights follow only if told to sync."""
        if self.stale:
            self.sync()
        was_held, self._is_held = self._is_held, True
        try:
            yield
        finally:
            self._is_held = was_held

    @property
    def stale(self) -> bool:
        """Whether the masters have visibly changed since the last sync."""
        if self._packed_from is None:
            return True
        if self._is_held:
            return False
        masters = list(self._masters())
        # A sync of shards is a collective, which only the user can place.
        return not any(map(is_sharded, masters)) and self._packed_from != fingerprint(masters)

    def _mark_fresh(self) -> None:
        masters = list(self._masters())
        _watched.update({id(master): master for master in masters})
        self._packed_from = fingerprint(masters)

    def _masters(self) -> Iterable[Tensor]:
        return self.parameters()

    def _pack(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A round trip through another type can end at the old address with other values.
        before = fingerprint(self._masters())
        super()._apply(fn, recurse)
        if fingerprint(self._masters()) != before:
            self._packed_from = None
        return self


def sync(model: nn.Module) -> None:
    """Repacks every packed weight in `model`.

    Optimiser steps, `load_state_dict`, `.to()` and in-place writes are noticed without this. Writes
    through `.data` or a collective are not, and neither is anything in a `Model` under FSDP2.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"sync takes a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        if isinstance(module, PackedModule):
            module.sync()


def expire(model: nn.Module) -> None:
    """Has each packed weight repacked on its next use. Unlike `sync`, it gathers nothing."""
    for module in model.modules():
        if isinstance(module, PackedModule):
            module._packed_from = None


def sharded_steps() -> int:
    """How many optimiser steps have changed sharded parameters."""
    return _sharded_steps


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Tensor:
    """A parameter's values, gathered from all ranks if it is sharded."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def fingerprint(masters: Iterable[Tensor]) -> list[tuple[int, int, int]]:
    return [(id(m), m.data_ptr(), 0 if m.is_inference() else m._version) for m in masters]
