"""Checkpoints of a model in training. Each is also a model's folder, with config and tokenizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minite.distributed.ranks import Ranks
from minite.distributed.shards import Shard, even_borders, own_rows
from minite.model import Model
from minite.model.files import is_adapter, write_config
from minite.model.lora_files import SavedAdapter
from minite.model.rounding import read_tables, write_tables
from minite.optim import ClippedAdamW
from minite.quant import moments
from minite.quant.staleness import is_sharded
from minite.runs.checkpoints import WEIGHT, Saved, Tensors, save_checkpoint


def save_model_state(
    target: Path,
    model: Model,
    tensors: Tensors,
    values: Mapping[str, Any],
    ranks: Ranks,
) -> None:
    """The masters and the rounding tables, with other `tensors` and `values`. All ranks call it.

    Of a model with adapters it saves those alone, unless no folder holds its base.
    """
    if model.base:
        save_checkpoint(target, tensors, values, ranks, model.save_adapter)
        return

    def describe(folder: Path) -> None:
        write_config(folder, model.config, "float32")
        write_tables(folder, model.rounding)

    save_checkpoint(target, {**_masters(model), **tensors}, values, ranks, describe)


def load_model_state(saved: Saved, model: Model, tensors: Tensors, ranks: Ranks) -> None:
    """Fills the masters and `tensors`, and gives the model the saved tables. It does not sync."""
    if is_adapter(saved.path):
        saved.load_into(tensors, ranks)
        model.load_state_dict(SavedAdapter(saved.path).factors(model.config), strict=False)
        return
    saved.load_into({**_masters(model), **tensors}, ranks)
    model.rounding = read_tables(saved.path)


def moments_of(model: Model, optimizer: ClippedAdamW, ranks: Ranks) -> Tensors:
    """To load them, set `optimizer.num_updates` first: before any update there are none."""
    return {
        f"{kind}/{name}": Shard(moment, even_borders(len(parameter), ranks.size))
        if is_sharded(parameter)
        else moment
        for name, parameter in (model.named_parameters() if optimizer.num_updates else ())
        if parameter.requires_grad
        for kind, moment in optimizer.moments(parameter).items()
    }


def load_moments(saved: Saved, model: Model, optimizer: ClippedAdamW, ranks: Ranks) -> None:
    """Converts those that were saved under another `optim.moments`."""
    own, names = moments_of(model, optimizer, ranks), set(saved.names)
    for name, parameter in model.named_parameters():
        keys = {kind: f"{kind}/{name}" for kind in moments.KINDS}
        wanted = {key: own[key] for key in keys.values() if key in own}
        found = {kind: key for kind, key in keys.items() if key in names}
        if not found or wanted.keys() <= names:
            saved.load_into(wanted, ranks)
            continue
        rows = own_rows(len(parameter), ranks) if is_sharded(parameter) else slice(None)
        stored = {kind: saved.read(key)[rows] for kind, key in found.items()}
        values = moments.read(stored, parameter.device)
        moments.write(optimizer.moments(parameter), values, optimizer.num_updates)


def _masters(model: Model) -> Tensors:
    return {WEIGHT + name: parameter for name, parameter in model.named_parameters()}
