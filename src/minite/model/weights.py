"""A model's FP32 masters, in Python modules, beside the packed store that all kernels read."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from minite._native import classes, ops, resolve_device
from minite.model import files
from minite.model.config import ModelConfig
from minite.model.modules import DecoderLayer, fetch, register
from minite.quant.recipe import Recipe, RecipeLike, check_backward
from minite.quant.staleness import PackedModule, whole
from minite.support.errors import InputError


class Weights(PackedModule):
    """What a `Model` holds, without the passes that run it."""

    _num_shards = 0  # of the masters, in a subclass that shards them

    def __init__(
        self, config: ModelConfig, recipe: RecipeLike, device: torch.device | str, masters: bool
    ) -> None:
        super().__init__()
        self.config = config
        self.folder: Path | None = None
        self.prepacked = False
        self.has_masters = masters
        self._recipe = Recipe.resolve(recipe)
        self._input_amax: dict[str, float] = {}
        self._store: Any
        self._allocate(resolve_device(device))
        self._blocks: list[dict[str, list[int]]] = self._store.parameter_shapes()
        # Modules are added in transformers' order, which then is the order of `parameters()`.
        self.model: Any = nn.Module()
        self.lm_head: Any
        self.model.embed_tokens = nn.Module()
        self.model.layers = nn.ModuleList(
            DecoderLayer(index, list(block) if masters else [])
            for index, block in enumerate(self._blocks[1:-1])
        )

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    @property
    def device(self) -> torch.device:
        return next((master.device for master in self.parameters()), self._store_device)

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        dtype: torch.dtype = torch.bfloat16,
        max_shard_size: int | str = "5GB",
    ) -> None:
        """Writes a folder that transformers loads. BF16 gives the same packed weights."""
        self._need_masters("be saved")
        if dtype not in (torch.bfloat16, torch.float32):
            raise InputError(f"save_pretrained: dtype must be bfloat16 or float32, got {dtype}")
        weights = {name: master.cpu() for name, master in self._whole_masters(dtype)}
        files.write_folder(Path(folder).expanduser(), self.config, weights, max_shard_size)

    def packed(self) -> Any:
        """The packed store, synced first if stale. It is one object until the model moves."""
        if self.stale:
            self.sync()
        return self._store

    def release(self) -> None:
        """Frees the packed store until it is next needed. The masters stay."""
        self._need_masters("release its packed weights")
        self._store, self._packed_from = None, None

    @property
    def needs_calibration(self) -> bool:
        """Whether the recipe has static activation scales that are not set yet."""
        return any(name not in self._input_amax for name in self._static_layers())

    @property
    def input_amax(self) -> dict[str, float]:
        """The static activation scales by layer name. Assign to it to restore them."""
        return dict(self._input_amax)

    @input_amax.setter
    def input_amax(self, scales: Mapping[str, float]) -> None:
        store = self.packed() if self._store is None else self._store
        for name, amax in scales.items():
            store.set_input_amax(name, amax)
        self._input_amax.update(scales)

    def describe(self) -> str:
        """One line on which back end runs the linear layers, and on what hardware."""
        kinds = Counter(
            "{weights} weights x {activations} activations on {backend} ({units})".format(**layer)
            for layer in self.packed().linear_layers().values()
        )
        return "; ".join(f"{n} layer{'s' * (n > 1)} of {kind}" for kind, n in kinds.items())

    def memory(self) -> dict[str, int]:
        """Bytes of packed weights, BF16 weights, learner-side copies and masters."""
        masters = sum(p.numel() * p.element_size() for p in self.parameters())
        return self.packed().memory() | {"master_bytes": masters}

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        result = super().load_state_dict(*args, **kwargs)
        if self.config.tied and self.has_masters:  # `assign=True` makes two parameters of the one.
            self.lm_head.weight = self.model.embed_tokens.weight
        return result

    def __getstate__(self) -> dict[str, Any]:
        self._need_masters("be copied")
        return super().__getstate__() | {"_store": None, "_packed_from": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._allocate(self.device)

    def _allocate(self, device: torch.device) -> None:
        config = self.config
        values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        store = classes.PackedStore.create(
            {name: int(value) for name, value in values.items() if isinstance(value, int)},
            list(config.sparse_layers),
            config.epsilon,
            self._recipe.entries(),
            config.rope.table(config.max_positions, config.head_dim, device),
            self.has_masters,
            self._num_shards > 0,
            has_room(config, device, self._num_shards),
        )
        _check_layers(self._recipe, store.linear_layers(), self.has_masters, device)
        self._store, self._store_device = store, device
        self.input_amax = self.input_amax

    @torch.inference_mode(False)
    def _fill(self, make: Callable[[str, list[int]], Tensor]) -> None:
        kept: dict[str, Tensor] = {}
        for index, block in enumerate(self._blocks):
            tensors = {n: kept[n] if n in kept else make(n, shape) for n, shape in block.items()}
            self._store.pack(index, list(tensors.values()))
            if self.has_masters or (index == 0 and self.config.tied):
                kept |= tensors
            del tensors  # before the next block's are made
        if self.has_masters:
            self._adopt(kept)
        self._mark_fresh()

    def _adopt(self, masters: Mapping[str, Tensor]) -> None:
        parameters = {name: nn.Parameter(tensor) for name, tensor in masters.items()}
        parameters.setdefault(files.HEAD, parameters[files.EMBEDDINGS])
        register(self, parameters)

    def _shapes(self) -> dict[str, list[int]]:
        return {name: shape for block in self._blocks for name, shape in block.items()}

    def _static_layers(self) -> list[str]:
        store = self.packed()
        names = (name for name in store.linear_layers() if name != "lm_head")
        return [name for name in names if store.input_amax(name) is not None]

    def _whole_masters(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        names = list(self._shapes())
        for name, master in zip(names, fetch(self, names), strict=True):
            yield name, whole(master).to(dtype)

    def _pack(self) -> None:
        if not self.has_masters:
            return
        if self._store is None or self.device != self._store_device:
            self._allocate(self.device)
        for index in range(len(self._blocks)):
            self._store.pack(index, [whole(master) for master in self._block_masters(index)])

    def _block_masters(self, index: int) -> list[Tensor]:
        return fetch(self, list(self._blocks[index])) if self.has_masters else []

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not self.has_masters and fn(torch.zeros(0, device=self.device)).device != self.device:
            self._need_masters("move to another device")
        return super()._apply(fn, recurse)

    def _need_masters(self, action: str) -> None:
        if not self.has_masters:
            fix = "its BF16 checkpoint" if self.prepacked else "it with masters=True"
            raise InputError(f"a model without masters cannot {action}: load {fix}")


def ample_memory(num_parameters: int, num_shards: int) -> float:
    """Masters, gradients and AdamW take 16 bytes a parameter. This leaves room for more."""
    return num_parameters * (16 / max(num_shards, 1) + 10)


def has_room(config: ModelConfig, device: torch.device, num_shards: int) -> bool:
    """Whether to keep BF16 weights and attention outputs for the backward pass."""
    if device.type != "cuda":
        return True
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    rows = config.num_layers * (attention + 3 * config.intermediate_size) + config.vocab_size
    experts = config.num_experts * config.expert_size - config.intermediate_size
    rows += len(config.sparse_layers) * 3 * experts
    needed = ample_memory(rows * config.hidden_size, num_shards)
    return torch.cuda.get_device_properties(device).total_memory >= needed


def _check_layers(
    recipe: Recipe, layers: Mapping[str, Mapping[str, str]], learns: bool, device: torch.device
) -> None:
    projections = [name for name in layers if name.endswith("_proj")]
    for pattern, fields in recipe.overrides.items():
        keeps_bf16 = set(fields.values()) <= {"bf16"}
        if not keeps_bf16 and not any(ops.name_matches(pattern, name) for name in projections):
            raise InputError(
                f"the override '{pattern}' matches only embeddings, norms, routers or the head, "
                "which always run in BF16"
            )
    for name in projections if learns else ():
        check_backward(name, layers[name], ".experts." in name, device)
