"""The model: making one, from files or at random, and saving it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from minite._native import resolve_device
from minite.model import files
from minite.model.config import ModelConfig
from minite.model.lora import ENDINGS, LoraLike, LoraOptions, first_values, resolve
from minite.model.lora_base import Base
from minite.model.lora_files import write_adapter
from minite.model.prepacked import fit_recipe, load_codes
from minite.model.reader import ModelReader
from minite.model.rounding import Tables, write_tables
from minite.model.scoring import Scorer, TokenLists, token_lists
from minite.model.store import factor_shapes, parameter_shapes
from minite.quant.calibration import calibrating
from minite.quant.recipe import Recipe, RecipeLike
from minite.quant.staleness import whole
from minite.support.errors import InputError

_Maker = Callable[[str, list[int]], Tensor]


class Model(Scorer):
    """A Qwen, Llama, Mistral, SmolLM3 or Gemma 3 under a recipe. See `from_pretrained`.

    Attributes:
        recompute: keep little of each layer, and compute the rest again in the backward pass.
        keep_attention: with `recompute`, also keep attention's result, which is dearest to repeat.
        folder: where the model was read from, if anywhere.
        prepacked: whether that was an NVFP4 checkpoint.
        lora: its adapters' settings, if it has any.
    """

    _base: tuple[Base, list[int]] | None = None  # with the counts of writes to it at the time

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        recipe: RecipeLike | None = None,
        device: torch.device | str = "cpu",
        *,
        masters: bool | None = None,
        lora: LoraLike = None,
    ) -> Self:
        """Reads safetensors from a folder or the Hugging Face hub. The default recipe is `nvfp4`.

        With `masters=False` the weights are packed a layer at a time and then dropped. Such a model
        samples and scores, but cannot be trained, saved, moved or given another recipe.

        An NVFP4 checkpoint keeps its own codes, and so has no masters. Unless a recipe is named, it
        runs as other engines would run it.

        With `lora`, a rank or `LoraOptions`, the weights stay frozen in BF16 and adapters train.
        An adapter's folder gives the merged model, or with `lora` its adapters to train further.
        """
        named, device = None if recipe is None else Recipe.resolve(recipe), resolve_device(device)
        lora = _checked(lora, masters)
        reader = ModelReader(files.find_folder(name_or_folder))
        if reader.layout and (masters or lora):
            raise InputError(
                f"{reader.folder} is quantised, so it has no master weights to train. Use its "
                "BF16 checkpoint, or decode this one with `minite export --format bf16`"
            )
        if reader.layout:
            shapes = parameter_shapes(reader.config)
            reader.check(shapes)
            model = cls(reader.config, fit_recipe(reader, shapes, named), device, False)
            model.input_amax = load_codes(reader, model._store_on(device), device)
            model._mark_fresh()
        elif lora:
            model = cls(reader.config, named or Recipe(), device, True, lora)
            model._read_with_adapters(reader)
        else:
            model = cls(reader.config, named or Recipe(), device, masters is not False)
            reader.check(model._shapes())
            model._take_tables(reader.tables())
            model._fill(lambda *spec: reader.read(*spec).to(device).to(torch.float32, copy=True))
        model.folder, model.prepacked = reader.folder, reader.layout is not None
        return model

    @classmethod
    def from_config(
        cls,
        config: str | Mapping[str, Any] | ModelConfig,
        recipe: RecipeLike = "nvfp4",
        device: torch.device | str = "cpu",
        *,
        masters: bool = True,
        seed: int = 0,
        embedding_spread: float | None = None,
        lora: LoraLike = None,
    ) -> Self:
        """Random weights, for a shape's name such as "qwen3-4b" or the contents of config.json."""
        if isinstance(config, str):
            config = ModelConfig.named(config)
        elif not isinstance(config, ModelConfig):
            config = ModelConfig.from_dict(config)
        model = cls(config, recipe, device, masters, _checked(lora, masters))
        generator = torch.Generator(model.device).manual_seed(seed)
        spread = config.source.get("initializer_range", 0.02)

        def draw(name: str, shape: list[int]) -> Tensor:
            tensor = torch.empty(shape, dtype=torch.float32, device=model.device)
            if len(shape) == 1:
                return tensor.fill_(0 if name.endswith("bias") or config.offset_gains else 1)
            own = embedding_spread if name == files.EMBEDDINGS else None
            return tensor.normal_(0, own or spread, generator=generator)

        model._fill(model._with_adapters(draw) if model.lora else draw)
        return model

    def with_recipe(self, recipe: RecipeLike) -> Model:
        """A model that shares these masters, and packs them by another recipe."""
        if self.prepacked and self.folder:
            return Model.from_pretrained(self.folder, recipe, self.device)
        return self._share_masters(Model, recipe)

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        dtype: torch.dtype = torch.bfloat16,
        max_shard_size: int | str = "5GB",
    ) -> None:
        """Writes a folder that transformers loads, with the tokenizer that the model came with.

        BF16 gives the same packed weights. Adapters are merged in.
        """
        self._need_masters("be saved")
        if (Path(folder).expanduser() / files.LORA).exists():
            raise InputError(f"{folder} holds an adapter: save the whole model in another folder")
        if dtype not in (torch.bfloat16, torch.float32):
            raise InputError(f"save_pretrained: dtype must be bfloat16 or float32, got {dtype}")
        weights = {name: master.cpu() for name, master in self._whole_masters(dtype)}
        files.write_folder(Path(folder).expanduser(), self.config, weights, max_shard_size)
        write_tables(Path(folder).expanduser(), self.rounding)

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes the adapters alone, in a folder that PEFT and `from_pretrained` load."""
        if not self.lora:
            raise InputError("this model has no adapters: load it with lora=RANK")
        if (base := self.base) is None:
            raise InputError(
                "no folder holds this model's base, as it is random or was changed after loading. "
                "Use save_pretrained, which merges the adapters in"
            )
        factors = {n: p for n, p in self.named_parameters() if n.endswith(ENDINGS)}
        write_adapter(Path(folder).expanduser(), self.config, self.lora, base, factors)

    @torch.no_grad()
    def merge_adapters(self) -> None:
        """Moves what the adapters have learnt into the base. The packed weights stay the same."""
        parameters, weights = dict(self.named_parameters()), self.weights()
        if any(p.any() for name, p in parameters.items() if name.endswith(ENDINGS[1])):
            for name in weights:
                parameters[name].copy_(weights[name])
            for name in filter(lambda name: name.endswith(ENDINGS[1]), parameters):
                parameters[name].zero_()

    @property
    def base(self) -> Base | None:
        """The files that hold the frozen weights of a model with adapters, if any do."""
        return self._base[0] if self._base and self._base[1] == self._base_writes() else None

    def calibrate(self, sequences: TokenLists, batch_tokens: int = 8192) -> None:
        """Sets the scales of `activation_outer=static` to the largest inputs in `sequences`."""
        batches: list[list[list[int]]] = []
        for tokens in filter(None, token_lists("sequence", sequences)):
            if not batches or sum(map(len, batches[-1])) + len(tokens) > batch_tokens:
                batches.append([])
            batches[-1].append(tokens)
        if not self._static_scales() or not batches:
            raise InputError("calibrate needs tokens, and a recipe with activation_outer=static")
        with calibrating(self), torch.no_grad():
            for batch in batches:
                self.score(batch, [[0]] * len(batch))

    def __getstate__(self) -> dict[str, Any]:
        """A copy's counts of writes start again from zero."""
        base = self.base
        return super().__getstate__() | {"_base": base and (base, [0] * len(self._base_writes()))}

    def _whole_masters(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        weights = self.weights()
        for name in self._shapes():
            yield name, whole(weights[name]).to(dtype)

    def _read_with_adapters(self, reader: ModelReader) -> None:
        if reader.adapter and str(reader.adapter.options) != str(self.lora):
            raise InputError(
                f"{reader.folder} holds adapters of {reader.adapter.options}. Give those settings "
                "to train them further, or merge them first with `minite export --format bf16`"
            )
        reader.check(self._shapes())
        base = reader.adapter.base if reader.adapter else Base.at(reader.folder)
        self._take_tables(reader.tables())
        self._fill(self._with_adapters(reader.read_base, reader.factors))
        self._base = base, self._base_writes()

    def _with_adapters(self, read: _Maker, saved: dict[str, Tensor] | None = None) -> _Maker:
        """Makes the adapters too, and the base in BF16 as each tensor comes."""
        assert self.lora is not None
        factors = saved or first_values(factor_shapes(self.config, self.lora), self.lora.seed)
        device = self.device

        def make(name: str, shape: list[int]) -> Tensor:
            if name in factors:
                return factors.pop(name).to(device, copy=True)
            return read(name, shape).to(device, torch.bfloat16, copy=True)

        return make

    def _base_writes(self) -> list[int]:
        return [p._version for name, p in self.named_parameters() if not name.endswith(ENDINGS)]

    def _take_tables(self, tables: Tables) -> None:
        super()._take_tables(tables)
        self._base = None  # Its tables are part of it.

    def _share_masters(self, kind: type[Model], recipe: RecipeLike) -> Model:
        self._need_masters("take another recipe")
        other = kind(self.config, recipe, self.device, True, self.lora)
        other.recompute, other.folder = self.recompute, self.folder
        other.keep_attention, other.rounding = self.keep_attention, self.rounding
        other.model, other.lm_head, other._base = self.model, self.lm_head, self._base
        return other


def _checked(lora: LoraLike, masters: bool | None) -> LoraOptions | None:
    if (options := resolve(lora)) and masters is False:
        raise InputError("lora is for training, which masters=False rules out: drop one of them")
    return options
