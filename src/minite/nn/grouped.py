"""Layers of experts, each run by one grouped GEMM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from minite.nn.layer import Layer, as_rows, like_input
from minite.nn.operators import project, sort_rows, weighted_sum
from minite.nn.projection import BLOCK, Projection
from minite.quant.recipe import Recipe, RecipeLike
from minite.quant.staleness import whole
from minite.support.errors import InputError


class _GroupedLayer(Layer):
    def reset_parameters(self) -> None:
        """Each expert starts as a `torch.nn.Linear` does."""
        for name, parameter in self.named_parameters():
            bound = self.get_parameter(name.replace("bias", "weight")).shape[-1] ** -0.5
            nn.init.uniform_(parameter, -bound, bound)

    def _pack(self) -> None:
        for name, projection in self.projections.items():
            projection.pack(whole(getattr(self, name)))

    def extra_repr(self) -> str:
        shapes = (f"{name}={list(getattr(self, name).shape)}" for name in self.projections)
        return f"{', '.join(shapes)}, recipe={self.recipe}"


class GroupedLinear(_GroupedLayer):
    """`num_groups` linear layers, each with its own outer scale. `weight` is [groups, out, in]."""

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: RecipeLike = "nvfp4",
    ) -> None:
        super().__init__()
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self.weight = _parameter((num_groups, out_features, in_features), device, dtype)
        self.bias = _parameter((num_groups, out_features), device, dtype) if bias else None
        self.reset_parameters()
        self.configure("GroupedLinear", Recipe.resolve(recipe))

    def configure(self, name: str, recipe: Recipe) -> None:
        """Takes the policy that `recipe` has for a layer of this name."""
        self.recipe, self._packed_from = recipe, None
        self.projections = {"weight": Projection(self, name, recipe.policy_for(name))}

    def forward(self, input: Tensor, counts: Tensor | Sequence[int]) -> Tensor:
        """The first `counts[0]` rows go through group 0, the next `counts[1]` through group 1...

        Counts on a GPU stay there: nothing waits for the device.
        """
        rows = as_rows(input, self.in_features)
        counts = torch.as_tensor(counts)
        if counts.shape != (self.num_groups,) or counts.is_floating_point():
            raise InputError(f"counts must be {self.num_groups} integers, got {counts!r:.80}")
        _require(
            (counts.sum() == len(rows)) & (counts.min() >= 0),
            "counts must not be negative, and must add up to the number of rows",
        )
        offsets = pad(counts.to(rows.device).cumsum(0), (1, 0)).int()
        out = project(self.projections["weight"].handle, rows, self.weight, offsets=offsets)[0]
        if self.bias is not None:
            places = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
            out = out + self.bias[torch.searchsorted(offsets[1:], places, right=True)]
        return like_input(out, input)


class Experts(_GroupedLayer):
    """The SwiGLU experts of a mixture, with the parameters and arguments of transformers' own."""

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: RecipeLike = "nvfp4",
    ) -> None:
        if hidden_size % BLOCK or intermediate_size % BLOCK:
            raise InputError(
                f"Experts needs sizes that are multiples of {BLOCK}, "
                f"got {hidden_size} and {intermediate_size}"
            )
        super().__init__()
        wide = 2 * intermediate_size
        self.gate_up_proj = _parameter((num_experts, wide, hidden_size), device, dtype)
        self.down_proj = _parameter((num_experts, hidden_size, intermediate_size), device, dtype)
        self.reset_parameters()
        self.configure("experts", Recipe.resolve(recipe))

    def configure(self, name: str, recipe: Recipe) -> None:
        """Takes the policies that `recipe` has for `name`.gate_up_proj and `name`.down_proj."""
        self.recipe, self._packed_from = recipe, None
        self.projections = {
            part: Projection(self, f"{name}.{part}", recipe.policy_for(f"{name}.{part}"), op)
            for part, op in (("gate_up_proj", "copy"), ("down_proj", "swiglu"))
        }

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Each token's weighted sum of its experts' outputs. Choices are [tokens, top_k]."""
        num_experts, _, width = self.gate_up_proj.shape
        x = as_rows(hidden_states, width)
        if top_k_index.shape[:-1] != (len(x),) or top_k_weights.shape != top_k_index.shape:
            raise InputError(
                f"top_k_index and top_k_weights must both be [{len(x)}, top_k], "
                f"got {list(top_k_index.shape)} and {list(top_k_weights.shape)}"
            )
        _require(
            ((top_k_index >= 0) & (top_k_index < num_experts)).all(),
            "top_k_index must not be negative, and must be below the number of experts",
        )
        offsets, sources, rows = sort_rows(top_k_index.int(), num_experts)
        first, second = (projection.handle for projection in self.projections.values())
        gate_up = project(first, x, self.gate_up_proj, None, None, offsets, sources, rows)[0]
        outputs = project(second, gate_up, self.down_proj, offsets=offsets)[0]
        return like_input(weighted_sum(outputs, rows, top_k_weights.float()), hidden_states)


def _parameter(shape: tuple[int, ...], device: Any, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


def _require(holds: Tensor, message: str) -> None:
    if holds.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(holds, message)
    elif not holds:
        raise InputError(message)
