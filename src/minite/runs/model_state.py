"""Checkpoints of a model in training. Each is also a model's folder, with config and tokenizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minite.distributed.ranks import Ranks
from minite.distributed.shards import Shard, even_borders
from minite.model import Model
from minite.model.files import write_config
from minite.optim import ClippedAdamW
from minite.runs.checkpoints import WEIGHT, Saved, Tensors, save_checkpoint

BUFFER = "buffer/"


def save_model_state(
    target: Path,
    model: Model,
    tensors: Tensors,
    values: Mapping[str, Any],
    ranks: Ranks,
) -> None:
    """The masters and the buffers, with any other `tensors` and `values`. All ranks call it."""

    def describe(folder: Path) -> None:
        write_config(folder, model.config, "float32")

    buffers = {
        BUFFER + name: buffer for name, buffer in model.named_buffers(remove_duplicate=False)
    }
    save_checkpoint(target, {**_masters(model), **buffers, **tensors}, values, ranks, describe)


def load_model_state(saved: Saved, model: Model, tensors: Tensors, ranks: Ranks) -> None:
    """Fills the masters and `tensors`, and gives the model the saved buffers. It does not sync."""
    saved.load_into({**_masters(model), **tensors}, ranks)
    for name in saved.names:
        if name.startswith(BUFFER):
            owner, _, leaf = name.removeprefix(BUFFER).rpartition(".")
            buffer = saved.read(name).to(ranks.device, copy=True)
            model.get_submodule(owner).register_buffer(leaf, buffer)


def moments_of(model: Model, optimizer: ClippedAdamW, ranks: Ranks) -> Tensors:
    """To load them, set `optimizer.num_updates` first: before any update there are none."""
    return {
        f"{kind}/{name}": Shard(moment, even_borders(len(parameter), ranks.size))
        for name, parameter in (model.named_parameters() if optimizer.num_updates else ())
        for kind, moment in optimizer.moments(parameter).items()
    }


def _masters(model: Model) -> Tensors:
    return {WEIGHT + name: parameter for name, parameter in model.named_parameters()}
