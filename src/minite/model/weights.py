"""A model's FP32 masters, in Python modules, beside the packed store that all kernels read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor, nn

from minite._native import resolve_device
from minite._native.model import PackedStore, Shapes
from minite.model import files
from minite.model.config import ModelConfig
from minite.model.lora import ENDINGS, LoraOptions, MergedWeights
from minite.model.modules import DecoderLayer, fetch, register
from minite.model.rounding import FILE, Tables
from minite.model.store import create_store, shapes_of
from minite.quant.calibration import CalibratedModule
from minite.quant.recipe import Recipe, RecipeLike
from minite.quant.staleness import whole
from minite.support.errors import InputError


class Weights(CalibratedModule):
    """What a `Model` holds, without the passes that run it."""

    _num_shards = 0  # of the masters, in a subclass that shards them

    def __init__(
        self,
        config: ModelConfig,
        recipe: RecipeLike,
        device: torch.device | str,
        masters: bool,
        lora: LoraOptions | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.folder: Path | None = None
        self.prepacked = False
        self.has_masters = masters
        self.lora = lora
        self._recipe = Recipe.resolve(recipe)
        self._input_amax: dict[str, float] = {}
        self._tables: dict[str, Tensor] = {}
        self._store: PackedStore | None = None
        self._store_device = resolve_device(device)
        blocks = self._store_on(self._store_device).blocks
        self._blocks = [shapes_of(block) for block in blocks]
        self._names = [[n for s in block for n in (*s.shapes, *s.factors)] for block in blocks]
        # Modules are added in transformers' order, which then is the order of `parameters()`.
        self.model: Any = nn.Module()
        self.lm_head: Any
        self.model.embed_tokens = nn.Module()
        self.model.layers = nn.ModuleList(
            DecoderLayer(index, names if masters else [])
            for index, names in enumerate(self._names[1:-1])
        )

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: RecipeLike) -> None:
        resolved = Recipe.resolve(recipe)
        self.release()
        self._recipe, self._input_amax = resolved, {}

    @property
    def rounding(self) -> Tables:
        """The tables by which NVFP4 weights round for the error in their output, if there are any.

        `minite distill` makes them, and they are saved and loaded with the weights.
        """
        if any(table.device != self.device for table in self._tables.values()):
            self._tables = {name: table.to(self.device) for name, table in self._tables.items()}
        return MappingProxyType(self._tables)

    @rounding.setter
    def rounding(self, tables: Tables) -> None:
        self._need_masters("round its weights again")
        self._take_tables(tables)

    @property
    def device(self) -> torch.device:
        return next((master.device for master in self.parameters()), self._store_device)

    def weights(self) -> Mapping[str, Tensor]:
        """The parameters under Hugging Face's names, each with its adapter added if it has one."""
        parameters = dict(self.named_parameters())
        return MergedWeights(parameters, self.lora.scale) if self.lora else parameters

    def packed(self) -> PackedStore:
        """The packed store, synced first if stale. It is one object until the model moves."""
        if self.stale:
            self.sync()
        assert self._store is not None
        return self._store

    def release(self) -> None:
        """Frees the packed store until it is next needed. The masters stay."""
        self._need_masters("release its packed weights")
        self._store, self._packed_from = None, None

    @property
    def needs_calibration(self) -> bool:
        """Whether the recipe has static activation scales that are not set yet."""
        return None in self._static_scales().values()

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
        self._store_on(self.device)

    def _take_tables(self, tables: Tables) -> None:
        shapes = self._shapes()
        for name, table in tables.items():
            if name not in shapes or table.dim() != 2 or len(table) != shapes[name][-1]:
                raise InputError(
                    f"the rounding table {name} of shape {list(table.shape)} fits no weight of "
                    f"this model. Is its {FILE} that of another?"
                )
        self._tables, self._packed_from = dict(tables), None

    def _store_on(self, device: torch.device) -> PackedStore:
        """The store as it is, packed or not. A new one takes the place of one elsewhere."""
        if self._store is None or device != self._store_device:
            self._store = create_store(
                self.config,
                self._recipe,
                device,
                trainable=self.has_masters,
                num_shards=self._num_shards,
                lora=self.lora,
            )
            self._store_device = device
            self.input_amax = self.input_amax
        return self._store

    @torch.inference_mode(False)
    def _fill(self, make: Callable[[str, list[int]], Tensor]) -> None:
        store = self._store_on(self.device)
        kept: dict[str, Tensor] = {}
        for index, slots in enumerate(store.blocks):
            block = {
                n: shape for slot in slots for n, shape in (slot.shapes | slot.factors).items()
            }
            tensors = {n: kept[n] if n in kept else make(n, shape) for n, shape in block.items()}
            store.pack(index, list(tensors.values()), self.rounding)
            if self.has_masters or (index == 0 and self.config.tied):
                kept |= tensors
            del tensors  # before the next block's are made
        if self.has_masters:
            self._adopt(kept)
        else:
            self._tables = {}
        self._mark_fresh()

    def _adopt(self, masters: Mapping[str, Tensor]) -> None:
        parameters = {
            name: nn.Parameter(tensor, requires_grad=not self.lora or name.endswith(ENDINGS))
            for name, tensor in masters.items()
        }
        parameters.setdefault(files.HEAD, parameters[files.EMBEDDINGS])
        register(self, parameters)

    def _shapes(self) -> Shapes:
        return {name: shape for block in self._blocks for name, shape in block.items()}

    def _static_scales(self) -> dict[str, float | None]:
        store = self.packed()
        names = (name for name in store.linear_layers() if name != "lm_head")
        return {name: self._input_amax.get(name) for name in names if store.has_static_scale(name)}

    def _replace_scales(self, scales: Mapping[str, float]) -> None:
        self._start_calibrating()  # which empties the store's own
        self.packed().set_calibrating(False)
        self._input_amax = {}
        self.input_amax = scales

    def _start_calibrating(self) -> None:
        self.packed().set_calibrating(True)

    def _stop_calibrating(self) -> dict[str, float]:
        store = self.packed()
        store.set_calibrating(False)
        return {name: store.input_amax(name) for name in self._static_scales()}

    def _pack(self) -> None:
        if not self.has_masters:
            return
        store = self._store_on(self.device)
        tables = self.rounding
        for index in range(len(self._blocks)):
            store.pack(index, [whole(master) for master in self._block_masters(index)], tables)

    def _block_masters(self, index: int) -> list[Tensor]:
        return fetch(self, self._names[index]) if self.has_masters else []

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not self.has_masters and fn(torch.zeros(0, device=self.device)).device != self.device:
            self._need_masters("move to another device")
        return super()._apply(fn, recurse)

    def _need_masters(self, action: str) -> None:
        if not self.has_masters:
            fix = "its BF16 checkpoint" if self.prepacked else "it with masters=True"
            raise InputError(f"a model without masters cannot {action}: load {fix}")
