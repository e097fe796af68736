"""What an export is made from: a model's files, or a `Model` in memory."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from minite.data.examples import DataOptions
from minite.model import Model, ModelConfig, parameter_shapes
from minite.model.reader import ModelReader
from minite.model.rounding import Tables
from minite.quant.recipe import Recipe
from minite.quant.staleness import is_sharded
from minite.runs.sources import Source
from minite.support.errors import InputError

SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Origin:
    config: ModelConfig
    folder: Path | None
    read: Callable[[str], Tensor]
    """A parameter by its name."""
    load: Callable[[Recipe], Model]
    """A model of these weights that can sample."""
    shard_bytes: int
    rounding: Tables
    quantised: ModelReader | None = None
    """The files, if they hold NVFP4 already."""
    recipe: Recipe | None = None
    """This and the fields below are its own defaults for an export."""
    prompts: Callable[[], DataOptions | None] = lambda: None
    input_amax: dict[str, float] = field(default_factory=dict)


def find_origin(model: Model | str | os.PathLike[str], device: str) -> Origin:
    if not isinstance(model, Model):
        if not isinstance(model, str | os.PathLike):
            raise InputError(
                f"export takes a minite.Model, a folder or a name, got {type(model).__name__}. "
                "Save it with save_pretrained, and export the folder"
            )
        return _in_files(Source.find(model), device)
    if any(map(is_sharded, model.parameters())):
        raise InputError("export a sharded model from the folder that its save_pretrained writes")
    if model.has_masters:
        weights = model.weights()
        origin = Origin(
            model.config,
            model.folder,
            lambda name: weights[name].detach(),
            model.with_recipe,
            SHARD_BYTES,
            model.rounding,
        )
    elif model.folder:
        origin = _in_files(Source(model.folder), device)
    else:
        raise InputError("a model without masters cannot be exported: make it with masters=True")
    return replace(origin, recipe=model.recipe, input_amax=model.input_amax)


def _in_files(source: Source, device: str) -> Origin:
    reader = ModelReader(source.folder)
    shapes = parameter_shapes(reader.config)
    reader.check(shapes)
    return Origin(
        reader.config,
        source.folder,
        read=lambda name: reader.read(name, shapes[name]),
        load=lambda recipe: Model.from_pretrained(source.folder, recipe, device, masters=False),
        shard_bytes=reader.files.largest_bytes,
        rounding=reader.tables(),
        quantised=reader if reader.layout else None,
        recipe=source.recipe,
        prompts=source.prompts,
    )
