"""The model: making one, from files or at random, and saving it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from minite._native import resolve_device
from minite.model import files
from minite.model.config import ModelConfig
from minite.model.modules import fetch
from minite.model.prepacked import fit_recipe, load_codes
from minite.model.reader import ModelReader
from minite.model.rounding import read_tables, write_tables
from minite.model.scoring import Scorer, TokenLists, token_lists
from minite.model.store import parameter_shapes
from minite.quant.calibration import calibrating
from minite.quant.recipe import Recipe, RecipeLike
from minite.quant.staleness import whole
from minite.support.errors import InputError


class Model(Scorer):
    """A Qwen, Llama, Mistral, SmolLM3 or Gemma 3 under a recipe. See `from_pretrained`.

    Attributes:
        recompute: keep little of each layer, and compute the rest again in the backward pass.
        folder: where the model was read from, if anywhere.
        prepacked: whether that was an NVFP4 checkpoint.
    """

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        recipe: RecipeLike | None = None,
        device: torch.device | str = "cpu",
        *,
        masters: bool | None = None,
    ) -> Self:
        """Reads safetensors from a folder or the Hugging Face hub. The default recipe is `nvfp4`.

        With `masters=False` the weights are packed a layer at a time and then dropped. Such a model
        samples and scores, but cannot be trained, saved, moved or given another recipe.

        An NVFP4 checkpoint keeps its own codes, and so has no masters. Unless a recipe is named, it
        runs as other engines would run it.
        """
        named, device = None if recipe is None else Recipe.resolve(recipe), resolve_device(device)
        reader = ModelReader(files.find_folder(name_or_folder))
        if reader.layout and masters:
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
        else:
            model = cls(reader.config, named or Recipe(), device, masters is not False)
            reader.check(model._shapes())
            model._take_tables(read_tables(reader.folder))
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
    ) -> Self:
        """Random weights, for a shape's name such as "qwen3-4b" or the contents of config.json."""
        if isinstance(config, str):
            config = ModelConfig.named(config)
        elif not isinstance(config, ModelConfig):
            config = ModelConfig.from_dict(config)
        model = cls(config, recipe, device, masters)
        generator = torch.Generator(model.device).manual_seed(seed)
        spread = config.source.get("initializer_range", 0.02)

        def draw(name: str, shape: list[int]) -> Tensor:
            tensor = torch.empty(shape, dtype=torch.float32, device=model.device)
            if len(shape) == 1:
                return tensor.fill_(0 if name.endswith("bias") or config.offset_gains else 1)
            own = embedding_spread if name == files.EMBEDDINGS else None
            return tensor.normal_(0, own or spread, generator=generator)

        model._fill(draw)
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

        BF16 gives the same packed weights.
        """
        self._need_masters("be saved")
        if dtype not in (torch.bfloat16, torch.float32):
            raise InputError(f"save_pretrained: dtype must be bfloat16 or float32, got {dtype}")
        weights = {name: master.cpu() for name, master in self._whole_masters(dtype)}
        files.write_folder(Path(folder).expanduser(), self.config, weights, max_shard_size)
        write_tables(Path(folder).expanduser(), self.rounding)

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

    def _whole_masters(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        names = list(self._shapes())
        for name, master in zip(names, fetch(self, names), strict=True):
            yield name, whole(master).to(dtype)

    def _share_masters(self, kind: type[Model], recipe: RecipeLike) -> Model:
        self._need_masters("take another recipe")
        other = kind(self.config, recipe, self.device, masters=True)
        other.recompute, other.folder = self.recompute, self.folder
        other.rounding = self.rounding
        other.model, other.lm_head = self.model, self.lm_head
        return other
