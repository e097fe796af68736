"""The model with its masters sharded by FSDP2, and a whole packed store on every rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from minite.distributed.ranks import Ranks
from minite.distributed.shards import local, own_rows
from minite.distributed.sync import pack_block
from minite.model import Model, ModelConfig
from minite.model.modules import fetch
from minite.model.weights import has_room
from minite.quant.recipe import RecipeLike

# The backward pass multiplies by the BF16 rounding of the masters, so that is all it gathers.
_PRECISION = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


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
        self, config: ModelConfig, recipe: RecipeLike, device: torch.device | str, masters: bool
    ) -> None:
        super().__init__(config, recipe, device, masters)
        self._gather = _AllGather(self.ranks)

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

    def expect_more_passes(self, more: bool) -> None:
        """A device with room for the whole model sums gradients only in an update's last pass."""
        root: Any = self
        root.set_requires_gradient_sync(not (more and has_room(self.config, self.device, 1)))

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        run = partial(super().forward, *args, **kwargs)
        if not torch.is_grad_enabled():
            return run()
        with self._gather.skipped():
            return super().__call__(run)

    def forward(self, run: Callable[[], list[Tensor]]) -> list[Tensor]:  # type: ignore[override]
        """Takes its arguments bound, as FSDP2's hook would search every token for tensors."""
        return run()

    def _run_layers(self, scoring: Any) -> tuple[Tensor, Tensor | None]:
        if torch.is_grad_enabled():
            return super()._run_layers(scoring)
        x, addend = scoring.embed([]), None
        for index in range(self.config.num_layers):  # past the modules, and so past FSDP2
            x, addend = scoring.layer(index, x, addend, [])
        return x, addend

    def _block_masters(self, index: int) -> list[Tensor]:
        return super()._block_masters(index) if torch.is_grad_enabled() else []

    @torch.inference_mode(False)
    def _fill(self, make: Callable[[str, list[int]], Tensor]) -> None:
        """Shards empty parameters first, so that no more than one is ever whole."""
        shapes = self._shapes()
        self._adopt({name: torch.empty(shape, device="meta") for name, shape in shapes.items()})
        mesh = init_device_mesh(self.ranks.device.type, (self.ranks.size,))
        modules: list[Any] = [*self.model.layers, self]
        for module in modules:
            # The embeddings and the head are whole in the store: nothing gathers them again.
            fully_shard(
                module, mesh=mesh, mp_policy=_PRECISION, reshard_after_forward=module is not self
            )
            module.set_custom_all_gather(self._gather)
            module.set_custom_reduce_scatter(_ReduceScatter(self.ranks))
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            module.register_forward_pre_hook(_keep_fp32_gradients)
        self.to_empty(device=self.ranks.device)
        for (name, shape), master in zip(shapes.items(), fetch(self, list(shapes)), strict=True):
            local(master).copy_(make(name, shape)[own_rows(shape[0], self.ranks)])
        self.sync()

    def _pack(self) -> None:
        if self._store is None:
            self._allocate(self.device)
        for index, block in enumerate(self._blocks):
            masters = dict(zip(block, fetch(self, list(block)), strict=True))
            pack_block(self._store, index, masters, self.ranks)


def _keep_fp32_gradients(module: nn.Module, _: Any) -> None:
    """Autograd would round a gradient to the type of the gathered parameter."""
    for parameter in module.parameters():
        if parameter.dtype == torch.bfloat16 and parameter.requires_grad:
            parameter.grad_dtype = torch.float32


class _Collective:
    """FSDP2's own collective, with its bytes counted."""

    def __init__(self, ranks: Ranks) -> None:
        self._traffic = ranks.traffic

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    _is_skipped = False

    @contextmanager
    def skipped(self) -> Iterator[None]:
        """Parameters gathered meanwhile have no values, and only stand for them in the graph."""
        self._is_skipped = True
        try:
            yield
        finally:
            self._is_skipped = False

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if self._is_skipped:
            return None
        self._traffic["fsdp_gather"] += output_tensor.nbytes
        return dist.all_gather_into_tensor(output_tensor, input_tensor, **options)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self._traffic["fsdp_reduce"] += input_tensor.nbytes
        return dist.reduce_scatter_tensor(output_tensor, input_tensor, **options)
