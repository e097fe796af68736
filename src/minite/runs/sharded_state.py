"""Tensors in the format of torch.distributed.checkpoint, which any number of ranks can read."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from minite.distributed.ranks import Ranks


def sharded_like(rows: Tensor, parameter: Any) -> Tensor:
    """This rank's rows of a tensor that is cut as `parameter` is, though perhaps on the CPU."""
    mesh = parameter.device_mesh
    if rows.device.type != mesh.device_type:
        mesh = DeviceMesh.from_group(mesh.get_group(), rows.device.type)
    return DTensor.from_local(
        rows, mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )


def save(tensors: dict[str, Tensor], folder: Path) -> None:
    try:
        dcp.save(tensors, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        raise OSError(_first_cause(error)) from error


def load(tensors: dict[str, Tensor], folder: Path, ranks: Ranks) -> None:
    """Reads in place. Raises ValueError if the files are damaged or hold other tensors."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(tensors, checkpoint_id=folder, no_dist=not ranks.joined)
    except dcp.CheckpointException as error:
        raise ValueError(_first_cause(error)) from error
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"its .metadata is damaged ({error})") from error


def _first_cause(error: dcp.CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(cause).strip().partition("\n")[0] or "one of its files is cut short or damaged"
