"""Megatron's dense layers, with its arguments, parameters and collectives, and minite's product."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn import functional

from minite.adapters.megatron.shard import Shard
from minite.nn.projection import BLOCK
from minite.quant.recipe import Recipe, RecipeLike
from minite.support.errors import InputError


class _Linear(Shard):
    bias: Tensor | None
    input_size: int

    def __init__(
        self, *args: Any, recipe: RecipeLike = "nvfp4", layer_name: str = "", **kwargs: Any
    ) -> None:
        """The recipe's patterns are matched against `layer_name`."""
        if kwargs.get("skip_weight_param_allocation"):
            raise InputError("a minite layer packs its own weight, so it must allocate one")
        super().__init__(*args, **kwargs)
        self.configure(layer_name or type(self).__name__, Recipe.resolve(recipe))

    def _forward_impl(
        self,
        input: Tensor,
        weight: Tensor,
        *,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        **_: Any,
    ) -> Tensor:
        if weight is not self.weight:
            raise InputError("a minite layer packs its own weight, so forward takes no other")
        x, gain = self._input_and_gain(input)
        if allreduce_dgrad:
            x = tensor_parallel.copy_to_tensor_model_parallel_region(x, self.tp_group)
            if gain is not None:
                gain = tensor_parallel.copy_to_tensor_model_parallel_region(gain, self.tp_group)
        return self._product(x, gain, gathers=sequence_parallel)

    def _input_and_gain(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        return input, None


class ColumnParallelLinear(_Linear, tensor_parallel.ColumnParallelLinear):
    """Each rank has some of the weight's rows."""

    def _packed_bias(self) -> Tensor | None:
        return None if self.skip_bias_add else self.bias


class RowParallelLinear(_Linear, tensor_parallel.RowParallelLinear):
    """Each rank has some of the weight's columns, and of the input's."""

    along_input = True


class NormColumnParallelLinear(ColumnParallelLinear):
    """The config's norm and then a column-parallel layer, with Transformer Engine's names.

    A plain RMSNorm runs in the kernel that quantises. Any other runs before it, in torch.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, zeros = self.config, self.weight.detach().new_zeros(self.input_size)
        self.layer_norm_weight = nn.Parameter(zeros + (not config.layernorm_zero_centered_gamma))
        self.layer_norm_bias = nn.Parameter(zeros) if config.normalization == "LayerNorm" else None
        for parameter in (self.layer_norm_weight, self.layer_norm_bias):
            if parameter is not None:  # Megatron then adds up its gradient over the group.
                parameter.sequence_parallel = self.sequence_parallel  # type: ignore[attr-defined]

    def configure(self, name: str, recipe: Recipe) -> None:
        super().configure(name, recipe)
        config, projection = self.config, self.projections["weight"]
        plain = config.normalization == "RMSNorm" and not config.layernorm_zero_centered_gamma
        if plain and self.input_size % BLOCK == 0:
            projection.op, projection.epsilon = "norm", config.layernorm_epsilon

    def _input_and_gain(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.projections["weight"].op == "norm":
            return input, self.layer_norm_weight
        config, shape, x = self.config, [self.input_size], input.to(torch.float32)
        gain = self.layer_norm_weight.float() + config.layernorm_zero_centered_gamma
        if self.layer_norm_bias is None:
            x = functional.rms_norm(x, shape, gain, config.layernorm_epsilon)
        else:
            bias = self.layer_norm_bias.float()
            x = functional.layer_norm(x, shape, gain, bias, config.layernorm_epsilon)
        return x.to(input.dtype), None
