"""The model with its masters sharded by FSDP2, and a whole packed store on every rank."""

from collections.abc import Callable
from functools import cached_property, partial
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor

from minite._native.model import ScoringPass
from minite.distributed.fsdp import AllGather, ReduceScatter, shard
from minite.distributed.ranks import Ranks
from minite.distributed.shards import local, own_rows
from minite.distributed.sync import sync_block
from minite.model import LoraOptions, Model, ModelConfig
from minite.model.modules import fetch
from minite.model.store import has_spare_memory
from minite.quant.recipe import RecipeLike
from minite.support.errors import InputError


class ShardedModel(Model):
    """Make one with `on(ranks)`. Its backward pass, `sync` and `save_pretrained` are collectives.

    Forward passes read only the packed store, so each rank may run as many as it likes. Gradients
    are summed over the ranks, not averaged.
    """

    ranks: Ranks

    @classmethod
    def on(cls, ranks: Ranks) -> type[Self]:
        """The class for these ranks, as in `ShardedModel.on(ranks).from_pretrained(...)`."""
        return type(cls.__name__, (cls,), {"ranks": ranks, "_num_shards": ranks.size})

    def __init__(
        self,
        config: ModelConfig,
        recipe: RecipeLike,
        device: torch.device | str,
        masters: bool,
        lora: LoraOptions | None = None,
    ) -> None:
        if lora:
            raise InputError("a model with adapters is not sharded: use minite.Model on each rank")
        super().__init__(config, recipe, device, masters)
        self._gather, self._reduce = AllGather(self.ranks), ReduceScatter(self.ranks)

    def with_recipe(self, recipe: RecipeLike) -> Model:
        """For sampling and scoring: gradients flow through this model alone."""
        return self._share_masters(ShardedModel.on(self.ranks), recipe)

    def save_pretrained(
        self,
        folder: str | PathLike[str],
        dtype: torch.dtype = torch.bfloat16,
        max_shard_size: int | str = "5GB",
    ) -> None:
        if self.ranks.leads:
            super().save_pretrained(folder, dtype, max_shard_size)
        else:
            for _ in self._whole_masters(dtype):
                pass

    def reduce_in(self, dtype: torch.dtype) -> None:
        """The type in which the ranks sum their gradients. The shards of the sum are FP32."""
        self._reduce.dtype = dtype

    def expect_more_passes(self, more: bool) -> None:
        """Ranks that all have room for the whole model sum gradients in the last pass alone."""
        root: Any = self
        root.set_requires_gradient_sync(not (more and self._holds_whole_gradients))

    @cached_property
    def _holds_whole_gradients(self) -> bool:
        return all(self.ranks.gather(has_spare_memory(self.config, self.device, 1)))

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        run = partial(super().forward, *args, **kwargs)
        if not torch.is_grad_enabled():
            return run()
        for layer, block in zip(self.model.layers, self.packed().blocks[1:-1], strict=True):
            layer.set_unshard_in_backward(any(slot.backward_reads_masters for slot in block))
        with self._gather.skipped():
            return super().__call__(run)

    def forward(self, run: Callable[[], list[Tensor]]) -> list[Tensor]:  # type: ignore[override]
        """Takes its arguments bound, as FSDP2's hook would search every token for tensors."""
        return run()

    def _run_layers(self, scoring: ScoringPass) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():
            return super()._run_layers(scoring)
        x, addend = scoring.embed([]), None
        for index in range(self.config.num_layers):  # past the modules, and so past FSDP2
            x, addend = scoring.layer(index, x, addend, [])
        assert addend is not None
        return x, addend

    def _block_masters(self, index: int) -> list[Tensor]:
        return super()._block_masters(index) if torch.is_grad_enabled() else []

    @torch.inference_mode(False)
    def _fill(self, make: Callable[[str, list[int]], Tensor]) -> None:
        """Shards empty parameters first, so that no more than one is ever whole."""
        shapes = self._shapes()
        self._adopt({name: torch.empty(shape, device="meta") for name, shape in shapes.items()})
        shard(self, self.model.layers, self.ranks, self._gather, self._reduce)
        self.to_empty(device=self.ranks.device)
        for (name, shape), master in zip(shapes.items(), fetch(self, list(shapes)), strict=True):
            local(master).copy_(make(name, shape)[own_rows(shape[0], self.ranks)])
        self.sync()

    def _pack(self) -> None:
        store, tables = self._store_on(self.device), self.rounding
        for index, block in enumerate(self._blocks):
            masters = dict(zip(block, fetch(self, list(block)), strict=True))
            with self.ranks.together():
                sync_block(store, index, masters, tables, self.ranks)
