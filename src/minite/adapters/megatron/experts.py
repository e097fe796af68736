"""The two linear layers of Megatron's `TEGroupedMLP`, each run by one grouped GEMM.

The token dispatcher does the communication, so these only agree on scales.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.utils import (
    ensure_metadata_has_dp_cp_group,
    make_sharded_tensors_for_checkpoint,
)
from megatron.core.utils import get_pg_rank, get_pg_size
from torch import Tensor

from minite.adapters.megatron.shard import Shard
from minite.quant.recipe import Recipe, RecipeLike
from minite.support.errors import InputError

_EXTRA = "_extra_state"


class _GroupedLinear(Shard):
    """Its parameters are `weight0`, `weight1`... and `bias0`..., as in Transformer Engine."""

    def __init__(
        self,
        num_experts: int,
        input_size: int,
        output_size: int,
        *,
        config: Any,
        pg_collection: Any,
        bias: bool,
        skip_bias_add: bool,
        recipe: RecipeLike = "nvfp4",
        layer_name: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.config, self.groups, self.tp_group = config, pg_collection, pg_collection.expt_tp
        self.num_experts, self.has_bias, self.skip_bias_add = num_experts, bias, skip_bias_add
        kwargs |= {"config": config, "bias": bias, "skip_bias_add": True, "tp_group": self.tp_group}
        for index in range(num_experts):
            # Megatron's own layer initialises the parameters, and marks how they are shared.
            for name, parameter in self._stock(input_size, output_size, kwargs).named_parameters():
                self.register_parameter(f"{name}{index}", parameter)
        self.configure(layer_name or type(self).__name__, Recipe.resolve(recipe))

    def _stock(self, input_size: int, output_size: int, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        """A copy, [experts, out, in]."""
        return torch.stack(self._matrices())

    def _matrices(self) -> list[Any]:
        return self._each("weight")

    def _each(self, name: str) -> list[Any]:
        return [self._parameters[f"{name}{index}"] for index in range(self.num_experts)]

    def forward(self, input: Tensor, counts: Sequence[int]) -> tuple[Tensor, list[Tensor] | None]:
        """Rows come sorted by expert. Under `skip_bias_add`, the biases come back too."""
        if (
            len(counts) != self.num_experts
            or min(counts) < 0
            or [sum(counts)] != [*input.shape[:-1]]
        ):
            raise InputError(
                f"counts must be {self.num_experts} numbers of rows that add up to those of the "
                f"input, {list(input.shape)}, got {counts!r:.80}"
            )
        offsets = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
        offsets = offsets.to(input.device, non_blocking=True)
        out = self._product(input, offsets=offsets)
        if not self.has_bias:
            return out, None
        if self.skip_bias_add:
            return out, self._each("bias")
        biases = torch.stack(self._each("bias"))
        return out + biases.repeat_interleave(offsets.diff(), 0, output_size=len(out)), None

    def backward_dw(self) -> None:
        """No gradient is ever put off."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Sequence[Any] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """In a checkpoint each expert is a stock layer, at its place among all ranks' experts."""
        metadata = ensure_metadata_has_dp_cp_group(metadata)
        axes = {"weight": 1} if self.along_input else {"weight": 0, "bias": 0}
        first = get_pg_rank(self.groups.ep) * self.num_experts
        count = get_pg_size(self.groups.ep) * self.num_experts
        state: dict[str, Any] = {}
        for index in range(self.num_experts):
            names = ["weight", "bias"] if self.has_bias else ["weight"]
            own = {name: self._parameters[f"{name}{index}"] for name in names} | {_EXTRA: None}
            if metadata.get("singleton_local_shards"):
                key, offsets = f"{first + index}.{prefix}", sharded_offsets
            else:
                place = (len(sharded_offsets), first + index, count)
                key, offsets = prefix, (*sharded_offsets, place)
            parts = make_sharded_tensors_for_checkpoint(
                own, key, axes, offsets, tp_group=self.tp_group, dp_cp_group=self.groups.expt_dp
            )
            state |= {f"{prefix}{name}{index}": parts[key + name] for name in own}
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in [key for key in state if key.startswith(prefix + _EXTRA)]:
            del state[key]
        super()._load_from_state_dict(state, prefix, *args)


class ColumnParallelGroupedLinear(_GroupedLinear):
    """Each rank has some rows of each of its experts."""

    def _stock(self, input_size: int, output_size: int, kwargs: dict[str, Any]) -> Any:
        stride = 2 if self.config.gated_linear_unit else 1
        return tensor_parallel.ColumnParallelLinear(
            input_size, output_size, stride=stride, **kwargs
        )


class RowParallelGroupedLinear(_GroupedLinear):
    """Each rank has some columns of each of its experts."""

    along_input = True

    def _stock(self, input_size: int, output_size: int, kwargs: dict[str, Any]) -> Any:
        return tensor_parallel.RowParallelLinear(
            input_size, output_size, input_is_parallel=True, **kwargs
        )
