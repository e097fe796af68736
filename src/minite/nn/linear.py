"""Linear layers under a recipe."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from minite._native.formats import shared_amax
from minite.nn.layer import Layer, as_rows, like_input
from minite.nn.operators import project
from minite.nn.projection import BLOCK, Projection
from minite.quant.recipe import Recipe, RecipeLike
from minite.quant.staleness import whole
from minite.support.errors import InputError


class Linear(Layer, nn.Linear):
    """`torch.nn.Linear`, multiplied as the recipe says. Inputs and outputs round to BF16.

    Attributes:
        siblings: the layers, this one among them, that share one outer scale of the weight.
    """

    siblings: tuple["Linear", ...] = ()

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: RecipeLike = "nvfp4",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.configure(type(self).__name__, Recipe.resolve(recipe))

    def configure(self, name: str, recipe: Recipe) -> None:
        """Takes the policy that `recipe` has for a layer of this name."""
        self.recipe, self.siblings, self._packed_from = recipe, (), None
        self.projections = {"weight": Projection(self, name, recipe.policy_for(name))}

    def forward(self, input: Tensor) -> Tensor:
        return self._project(input, None)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"

    def _project(self, x: Tensor, gain: Tensor | None) -> Tensor:
        handle, rows = self.projections["weight"].handle, as_rows(x, self.in_features)
        return like_input(project(handle, rows, self.weight, self.bias, gain)[0], x)

    def _masters(self) -> Iterable[Tensor]:
        weights = [layer.weight for layer in self.siblings or (self,)]
        return weights if self.bias is None else [*weights, self.bias]

    def _pack(self) -> None:
        projection, pieces = self.projections["weight"], [whole(s.weight) for s in self.siblings]
        amax = shared_amax(pieces, projection.policy) if pieces else None
        bias = None if self.bias is None else whole(self.bias)
        projection.pack(whole(self.weight), bias, amax)


class NormLinear(Linear):
    """RMSNorm and then a linear layer. One kernel normalises and quantises.

    Attributes:
        norm_weight: the norm's gain.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        eps: float = 1e-6,
        recipe: RecipeLike = "nvfp4",
    ) -> None:
        if in_features % BLOCK:
            raise InputError(
                f"NormLinear needs in_features to be a multiple of {BLOCK}, got {in_features}: "
                "use torch.nn.RMSNorm and minite.nn.Linear, which pads"
            )
        self.eps = eps
        super().__init__(in_features, out_features, bias, device, dtype, recipe=recipe)
        self.norm_weight = nn.Parameter(torch.ones(in_features, device=device, dtype=dtype))

    def configure(self, name: str, recipe: Recipe) -> None:
        super().configure(name, recipe)
        self.projections["weight"].op, self.projections["weight"].epsilon = "norm", self.eps

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "norm_weight"):
            nn.init.ones_(self.norm_weight)

    def forward(self, input: Tensor) -> Tensor:
        return self._project(input, self.norm_weight.to(torch.bfloat16))
