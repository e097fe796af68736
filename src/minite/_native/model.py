"""The packed store and the scoring pass: csrc/model/bindings.cpp.

A block is what one autograd node covers: the embeddings, then each layer, then the head.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from minite._native import classes
from minite._native.recipes import Entries, Policy, backward_reads_masters

Shapes = dict[str, list[int]]


class StoreSpec(NamedTuple):
    """All that decides what a store holds."""

    model: dict[str, float]
    layers: list[dict[str, float]]
    """These two have the numbers and flags of `ModelConfig`, and of each `LayerConfig`."""
    recipe: Entries
    trainable: bool
    sharded: bool
    spare_memory: bool


class Slot(NamedTuple):
    """One weight of the store."""

    shapes: Shapes
    """The parameters that are stacked by rows to make it."""
    policy: Policy
    """Empty unless it is a linear layer."""
    copy_bytes: int
    """Of its copy for the backward pass."""
    borrowed: bool
    """Whether another slot fills it, as with a tied head."""
    factors: Shapes
    """Its adapters' parameters. They follow `shapes` among a block's masters."""

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def is_quantised(self) -> bool:
        return self.policy.get("weights") in ("nvfp4", "fp8")

    @property
    def backward_reads_masters(self) -> bool:
        """In a sharded model. Otherwise the store is all that its backward pass needs."""
        return self.is_quantised and backward_reads_masters(self.policy)


class StoredCodes(NamedTuple):
    """A quantised weight in the standard layout, with one expert after another."""

    codes: Tensor
    block_scales: Tensor
    """Without columns, for FP8."""
    multipliers: Tensor
    """Float32, one for each row."""


def plan_store(spec: StoreSpec) -> list[list[Slot]]:
    """Each block's slots. Nothing is allocated."""
    return [[Slot(*slot) for slot in block] for block in classes.PackedStore.plan(*spec)]


class PackedStore:
    """All that a forward pass reads. It lives on the device of `ropes`, a table for each layer."""

    def __init__(self, spec: StoreSpec, ropes: Sequence[Tensor]) -> None:
        self.blocks = plan_store(spec)
        self._core = classes.PackedStore.create(spec.model, spec.layers, ropes, *spec[2:])

    def pack(self, block: int, parameters: Sequence[Tensor], tables: Mapping[str, Tensor]) -> None:
        """Quantises a block's masters, given in the order of its slots.

        A slot rounds by the table, if any, that has the name of its first parameter.
        """
        names = (name for slot in self.blocks[block] for name in slot.shapes)
        self._core.pack(block, parameters, {name: tables[name] for name in names if name in tables})

    def head(self) -> Tensor:
        """The head's weight, BF16 [vocabulary, hidden]."""
        return self._core.head()

    def load(
        self, block: int, *, plain: dict[str, Tensor], quantised: Mapping[str, StoredCodes]
    ) -> None:
        """In place of `pack`, for a store without backward copies.

        `quantised` has each such slot under the name of its first parameter, and `plain` has all
        other parameters in BF16.
        """
        self._core.load(block, plain, {name: list(one) for name, one in quantised.items()})

    def read_codes(self, layer_name: str) -> StoredCodes:
        return StoredCodes(*self._core.read_codes(layer_name))

    def version(self) -> int:
        """Rises whenever the results of a forward pass may have changed."""
        return self._core.version()

    def linear_layers(self) -> dict[str, Policy]:
        """Each one's policy, with the `backend` and the `units` that run it."""
        return self._core.linear_layers()

    def memory(self) -> dict[str, int]:
        return self._core.memory()

    def has_static_scale(self, layer_name: str) -> bool:
        return self._core.input_amax(layer_name) is not None

    def input_amax(self, layer_name: str) -> float:
        return self._core.input_amax(layer_name).item()

    def set_input_amax(self, layer_name: str, amax: float) -> None:
        self._core.set_input_amax(layer_name, amax)

    def set_calibrating(self, calibrating: bool) -> None:
        """While on, forward passes raise the static scales, which start again from zero."""
        self._core.set_calibrating(calibrating)

    def set_tracing(self, tracing: bool) -> list[tuple[str, Tensor]]:
        """While on, passes record each step's output. Returns and drops the record."""
        return self._core.set_tracing(tracing)


class ScoringPass:
    """The learner's forward pass, a block at a time. csrc/model/scoring.h describes each step.

    The residual stream is `x + addend`. `masters` are where a block's gradients go.
    """

    def __init__(
        self,
        store: PackedStore,
        prompts: list[list[int]],
        responses: list[list[int]],
        *,
        temperature: float = 1.0,
        recompute: bool = False,
        keep_attention: bool = False,
    ) -> None:
        options = float(temperature), bool(recompute), bool(keep_attention)
        self._core = classes.ScoringPass.create(store._core, prompts, responses, *options)

    def num_scored(self) -> int:
        return self._core.num_scored()

    def replay(self, choices: Tensor) -> None:
        self._core.replay(choices)

    def choices(self) -> Tensor:
        return self._core.choices()

    def scored_choices(self) -> tuple[Tensor, Tensor | None]:
        return self._core.scored_choices()

    def embed(self, masters: list[Tensor]) -> Tensor:
        return self._core.embed(masters)

    def layer(
        self, index: int, x: Tensor, addend: Tensor | None, masters: list[Tensor]
    ) -> list[Tensor]:
        """The next `x` and `addend`."""
        return self._core.layer(index, x, addend, masters)

    def head(
        self, x: Tensor, addend: Tensor, masters: list[Tensor], *, entropy_gradient: bool = False
    ) -> list[Tensor]:
        """The log-probs and the entropies."""
        outputs = self._core.head(x, addend, masters, entropy_gradient)
        return list(outputs[0].unbind()) if entropy_gradient else outputs

    def states(self, x: Tensor, addend: Tensor, masters: list[Tensor]) -> Tensor:
        return self._core.states(x, addend, masters)

    def logits(self, x: Tensor, addend: Tensor) -> Tensor:
        return self._core.logits(x, addend)
