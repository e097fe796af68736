"""Checkpoints: named tensors and plain values."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from minite.distributed.ranks import Ranks
from minite.distributed.shards import local, own_rows
from minite.runs.folder import RunFolder, read_versioned, write_versioned
from minite.runs.shared_folder import replacing_together
from minite.support.errors import InputError

# A shard passes through host memory whole.
_SHARD_BYTES = 1 << 30


def find_checkpoints(folder: RunFolder) -> list[Path]:
    """Oldest first. A checkpoint has its name only once it is whole."""
    numbered = [path for path in folder.checkpoints.glob("step-*") if path.name[5:].isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name[5:]))


def save_checkpoint(
    target: Path, tensors: dict[str, Tensor], values: dict[str, Any], ranks: Ranks
) -> None:
    try:
        with replacing_together(target, ranks) as draft:
            _save_tensors(tensors, draft, ranks)
            ranks.on_leader(lambda: write_versioned(draft / "state.json", values))
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"could not save {target}: {error}. Earlier checkpoints are whole: make room and "
            "run the same command again."
        ) from error


def read_values(path: Path) -> dict[str, Any]:
    return read_versioned(path / "state.json")


@torch.no_grad()
def load_tensors(path: Path, tensors: dict[str, Tensor], ranks: Ranks) -> None:
    try:
        _load_tensors(tensors, path, ranks)
    except (SafetensorError, ValueError) as error:
        raise InputError(
            f"cannot resume from {path}: {error}. Delete it to go on from the one before."
        ) from error


def _save_tensors(tensors: dict[str, Tensor], folder: Path, ranks: Ranks) -> None:
    if ranks.joined:
        _distributed().save(tensors, folder)
        return
    for index, shard in enumerate(_shards(tensors)):
        save_file(shard, folder / f"tensors-{index:05d}.safetensors")


def _load_tensors(missing: dict[str, Tensor], folder: Path, ranks: Ranks) -> None:
    """Either kind of run reads either kind of checkpoint."""
    if (folder / ".metadata").exists():
        _distributed().load(missing, folder, ranks)
        return
    for file in sorted(folder.glob("tensors-*.safetensors")):
        with safe_open(file, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118 (it is not a dict)
                saved = shard.get_tensor(name)
                if name not in missing or missing[name].shape != saved.shape:
                    raise ValueError(f"its {name} does not fit this model")
                local(missing.pop(name)).copy_(saved[own_rows(len(saved), ranks)])
    if missing:
        raise ValueError(f"it lacks {next(iter(missing))}")


def _distributed() -> Any:
    from minite.runs import sharded_state  # slow to import, and one process rarely needs it

    return sharded_state


def _shards(tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        shard[name] = tensor.contiguous().cpu()
        if sum(held.nbytes for held in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard
