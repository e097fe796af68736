"""A Megatron model's weights in an export layout: as tensors for an engine, or as a folder."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from minite.adapters.megatron.gathering import WholeWeights
from minite.adapters.megatron.names import chunks_of
from minite.adapters.megatron.shard import Shard
from minite.checkpoint.export import write_export
from minite.checkpoint.origin import SHARD_BYTES, Origin
from minite.checkpoint.packed import find_layout, packed_tensors
from minite.model import files
from minite.quant.recipe import Recipe, RecipeLike
from minite.support.errors import InputError

PathLike = str | os.PathLike[str]


def packed_weights(
    model: Any,
    source: PathLike,
    format: str = "modelopt",
    recipe: RecipeLike | None = None,
    input_amax: Mapping[str, float] | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """As `minite.packed_weights`. Every rank gets all tensors, and must run to their end.

    `source` is the Hugging Face model whose config describes `model`. Its weights are not read.
    """
    layout, folder = find_layout(format), files.find_folder(source, weights=False)
    config = files.read_config(folder)
    weights, (own_recipe, own_scales) = WholeWeights(model, config), _settings(model)
    scales = own_scales if input_amax is None else input_amax
    chosen = Recipe.resolve(recipe or own_recipe or "nvfp4" if layout else "bf16")
    return packed_tensors(weights.shapes, weights.read, layout, chosen, scales)


def export(
    model: Any,
    source: PathLike,
    out: PathLike,
    format: str = "modelopt",
    recipe: RecipeLike | None = None,
    *,
    input_amax: Mapping[str, float] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """As `minite.export`, with the config and tokenizer of `source`. Every rank must call it.

    Rank 0 writes. All ranks get its summary, or its error.
    """
    layout, folder = find_layout(format), files.find_folder(source, weights=False)
    config = files.read_config(folder)
    weights, (own_recipe, own_scales) = WholeWeights(model, config), _settings(model)
    if dist.get_rank() > 0:
        # Rank 0 names each tensor that it wants, so that its failure leaves no rank waiting.
        while isinstance(message := _from_first(), str):
            weights.fetch(message)
    else:

        def read(name: str) -> Tensor:
            return weights.read(_from_first(name))

        origin = Origin(
            config,
            folder,
            read,
            _no_model,
            SHARD_BYTES,
            {},
            recipe=own_recipe,
            input_amax=own_scales,
        )
        try:
            message = write_export(
                origin,
                out,
                layout,
                recipe,
                input_amax=input_amax,
                device=str(weights.device),
                overwrite=overwrite,
            )
        except Exception as error:
            kind = InputError if isinstance(error, InputError) else RuntimeError
            _from_first(kind(f"the export failed on rank 0: {error}"))
            raise
        _from_first(message)
    if isinstance(message, Exception):
        raise message
    return message


def _settings(model: Any) -> tuple[Recipe | None, dict[str, float]]:
    """The layers' recipe, and their static scales: the largest that any rank has."""
    layers = [m for chunk in chunks_of(model) for m in chunk.modules() if isinstance(m, Shard)]
    own = [(layer.recipe, layer.projections["weight"]) for layer in layers]
    lists: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(lists, [(recipe, one.name, one.input_amax) for recipe, one in own])
    found = [entry for entries in lists for entry in entries]
    scales: dict[str, float] = {}
    for _, name, amax in found:
        if amax:
            scales[name] = max(amax, scales.get(name, 0))
    return found[0][0] if found else None, scales


def _from_first(message: Any = None) -> Any:
    box = [message]
    dist.broadcast_object_list(box, 0)
    return box[0]


def _no_model(_: Recipe) -> NoReturn:
    raise InputError("to calibrate on prompts, export as bf16, and export that folder again")
