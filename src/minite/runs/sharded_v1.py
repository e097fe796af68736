"""Reads what several ranks saved in format version 1: that of torch.distributed.checkpoint.

Its index is a pickle, and a pickle can run any code. Here each class that an index names becomes
an inert record, and any other name is refused. The tensors come straight from their zip archives,
past the pickles in those.
"""

import io
import math
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

METADATA = ".metadata"

_INERT = {
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
    "torch": {"float32"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
    },
}


class _Record:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("torch", "Size"):
            return tuple
        if name not in _INERT.get(module, ()):
            raise ValueError(f"it asks to run {f'{module}.{name}'!r:.80}")
        return _Record


class _Rows(NamedTuple):
    first_row: int
    file: Path
    start: int
    length: int


def tensor_readers(folder: Path) -> dict[str, Callable[[], Tensor]]:
    """A function that reads each tensor. They, and this, raise ValueError for damage."""
    pieces = defaultdict(list)
    try:
        index = _IndexReader(io.BytesIO((folder / METADATA).read_bytes())).load().fields
        for key, place in index["storage_data"].items():
            file = folder / Path(place.fields["relative_path"]).name
            span = int(place.fields["offset"]), int(place.fields["length"])
            pieces[key.fields["fqn"]].append(_Rows(key.fields["offset"][0], file, *span))
        return {
            name: partial(_read, sorted(pieces[name]), list(map(int, tensor.fields["size"])))
            for name, tensor in index["state_dict_metadata"].items()
        }
    except Exception as error:  # Unpickling damaged bytes raises nearly any type.
        raise ValueError(str(error) or type(error).__name__) from error


def _read(pieces: list[_Rows], shape: list[int]) -> Tensor:
    values = bytearray()
    for piece in pieces:
        try:
            with piece.file.open("rb") as file:
                file.seek(piece.start)
                archive = io.BytesIO(file.read(min(piece.length, piece.file.stat().st_size)))
            values += zipfile.ZipFile(archive).read("archive/data/0")
        except (OSError, KeyError, zipfile.BadZipFile) as error:
            raise ValueError(f"{piece.file} cannot be read ({error})") from error
    if not values or len(values) != 4 * math.prod(shape):
        raise ValueError(f"its {METADATA} does not fit its tensors")
    return torch.frombuffer(values, dtype=torch.float32).view(shape)
