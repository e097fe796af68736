"""Shards a model's masters with FSDP2, whose gathers only the backward pass needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from minite.distributed.ranks import Ranks

# The backward pass multiplies by the BF16 rounding of the masters, so that is all it gathers.
_PRECISION = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


def shard(
    root: nn.Module,
    layers: Sequence[nn.Module],
    ranks: Ranks,
    gather: "AllGather",
    reduce: "ReduceScatter",
) -> None:
    """Each layer is a group of FSDP2, and the rest of `root` another. Gradients are summed."""
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    modules: list[Any] = [*layers, root]
    for module in modules:
        fully_shard(module, mesh=mesh, mp_policy=_PRECISION, reshard_after_forward=True)
        module.set_custom_all_gather(gather)
        module.set_custom_reduce_scatter(reduce)
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        module.register_forward_pre_hook(_keep_fp32_gradients)
    modules[-1].set_unshard_in_backward(False)  # The embeddings and the head are in the store.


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


class AllGather(_Collective):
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


class ReduceScatter(_Collective):
    dtype = torch.float32
    """Of what travels. The policy stays FP32, so that each rank adds its own passes in that."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return super().allocate(size, dtype=self.dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self._traffic["fsdp_reduce"] += input_tensor.nbytes
        return dist.reduce_scatter_tensor(output_tensor, input_tensor, **options)
