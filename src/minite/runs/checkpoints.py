"""Checkpoints: named tensors and plain values, with checksums. docs/runs.md gives the format.

Tensors are stored whole, so the files do not depend on how many ranks wrote them or will read them.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from minite.distributed.ranks import Ranks
from minite.distributed.shards import Shard, even_borders, gather_rows, local
from minite.model.files import INDEX, LORA, WEIGHTS
from minite.runs import sharded_v1
from minite.runs.folder import RunFolder, read_versioned, write_versioned
from minite.runs.shared_folder import replacing_together
from minite.support.atomic import unhide, writing
from minite.support.errors import InputError
from minite.support.hashes import hash_files

STATE = "state.json"
WEIGHT = "weight/"
"""Tensors with this prefix are stored without it, in Hugging Face's layout."""

Tensors = Mapping[str, Tensor | Shard]
"""Each is whole on every rank, or sharded by FSDP2, or this rank's rows as a `Shard`."""

# A file passes through host memory whole.
_FILE_BYTES = 1 << 30
_ALONE = Ranks(torch.device("cpu"))


def find_checkpoints(folder: RunFolder) -> list[Path]:
    """Oldest first."""
    return numbered(folder.checkpoints)


def is_checkpoint(folder: Path) -> bool:
    """Other programs too write a file called state.json beside a model."""
    state = folder / STATE
    if not state.is_file():
        return False
    return b'"format_version"' in state.read_bytes() or run_of(folder).read_manifest() is not None


def run_of(checkpoint: Path) -> RunFolder:
    """It has no manifest if the checkpoint has been copied out of its run."""
    return RunFolder(checkpoint.resolve().parent.parent)


def save_checkpoint(
    target: Path,
    tensors: Tensors,
    values: Mapping[str, Any],
    ranks: Ranks,
    add_files: Callable[[Path], object] = lambda folder: None,
) -> None:
    """All ranks call it, and share the writing. `target` has its name only once it is whole.

    `values` are anything that JSON holds. `add_files` runs on rank 0, with the folder to write to.
    """
    parts = {name: _as_part(tensor, ranks) for name, tensor in tensors.items()}
    weights = {n.removeprefix(WEIGHT): p for n, p in parts.items() if n.startswith(WEIGHT)}
    others = {name: part for name, part in parts.items() if not name.startswith(WEIGHT)}
    weight_files = _into_files("model", weights)
    if len(weight_files) == 1:
        weight_files = {WEIGHTS: weights}
    files = weight_files | _into_files("tensors", others)
    with replacing_together(target, ranks) as draft:
        _write_files(draft, files, ranks)
        if ranks.leads:
            add_files(draft)
        if ranks.leads and len(weight_files) > 1:
            places = {name: file for file, held in weight_files.items() for name in held}
            (draft / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
        own = list(files)[ranks.rank :: ranks.size]
        if ranks.leads:
            found = [str(f.relative_to(draft)) for f in draft.rglob("[!.]*") if f.is_file()]
            own += [name for name in found if name not in files]
        checksums = sorted(ranks.join(list(hash_files(draft, own).items())))
        state = {**values, "files": dict(checksums)}
        if ranks.leads:
            write_versioned(draft / STATE, state | {"sha256": _hash_state(state)})


class Saved:
    """A checkpoint on disk, of any format version. Call `verify` before trusting its tensors."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / STATE).is_file():
            raise _Damage(path, f"{path / STATE} is missing")
        state = read_versioned(path / STATE, partial(_Damage, path))
        self.version: int = state.pop("format_version")
        if self.version > 1 and state.pop("sha256", None) != _hash_state(state):
            raise _Damage(path, f"{path / STATE} does not match its checksum")
        self._checksums: dict[str, str] = state.pop("files", {})
        self.values: dict[str, Any] = state

    @property
    def is_model(self) -> bool:
        """Whether the folder loads as it is, in minite and in transformers."""
        return "config.json" in self._checksums or LORA in self._checksums

    @property
    def names(self) -> list[str]:
        return list(self._readers)

    def verify(self, ranks: Ranks = _ALONE, model_only: bool = False) -> None:
        """Raises unless every file is as it was written. Version 1 has no checksums to compare."""
        names = [n for n in self._checksums if not (model_only and n.startswith("tensors-"))]
        found = hash_files(self.path, names[ranks.rank :: ranks.size])
        for name, digest in ranks.join(list(found.items())):
            if digest != self._checksums[name]:
                fault = "does not match its checksum" if digest else "is missing"
                raise _Damage(self.path, f"{self.path / name} {fault}")

    def read(self, name: str) -> Tensor:
        """A whole tensor, on the CPU."""
        if name not in self._readers:
            raise _Damage(self.path, f"it lacks {name}")
        try:
            return self._readers[name]()
        except ValueError as error:
            raise _Damage(self.path, str(error)) from error

    def load_into(self, tensors: Tensors, ranks: Ranks) -> None:
        """Fills each of `tensors` in place, with this rank's rows if it is sharded."""
        for name, tensor in tensors.items():
            part, saved = _as_part(tensor, ranks), self.read(name)
            if list(saved.shape) != _shape(part):
                raise InputError(
                    f"{self.path} is of another model: its {name} has shape {list(saved.shape)}, "
                    f"not {_shape(part)}"
                )
            if isinstance(part, Shard):
                part.rows.copy_(saved[part.borders[ranks.rank] : part.borders[ranks.rank + 1]])
            else:
                part.copy_(saved)

    @cached_property
    def _readers(self) -> dict[str, Callable[[], Tensor]]:
        file = self.path / sharded_v1.METADATA
        readers: dict[str, Callable[[], Tensor]] = {}
        try:
            if self.version == 1 and file.exists():
                return sharded_v1.tensor_readers(self.path)
            for file in [*self.path.glob("model*.safetensors"), *self.path.glob("tensors-*")]:
                if self.version > 1 and file.name not in self._checksums:
                    continue
                prefix = WEIGHT if file.name.startswith("model") else ""
                with safe_open(file, "pt") as opened:
                    keys = opened.keys()
                readers |= {prefix + key: partial(_read, file, key) for key in keys}
        except (SafetensorError, ValueError) as error:
            raise _Damage(self.path, f"{file} cannot be read ({error})") from error
        return readers


class _Damage(InputError):
    """Finding a checkpoint to go back to reads whole files, so it waits until the error shows."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self._path, self._cause = path, cause

    def __str__(self) -> str:
        return f"the checkpoint {self._path} is damaged: {self._cause}. {self._advice}"

    @cached_property
    def _advice(self) -> str:
        for earlier in [path for path in numbered(self._path.parent) if path < self._path][::-1]:
            try:
                saved = Saved(earlier)
                saved.verify()
            except InputError:
                continue
            state = "is whole" if saved.version > 1 else "has no checksums, and may be whole"
            return f"{earlier} {state}: delete the later ones to go on from it."
        return "There is no earlier whole checkpoint beside it."


def numbered(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("step-*") if path.name[5:].isdecimal()]
    return sorted(found, key=lambda path: int(path.name[5:]))


def _read(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name)


def _hash_state(state: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def _as_part(tensor: Tensor | Shard, ranks: Ranks) -> Tensor | Shard:
    if isinstance(tensor, Shard):
        return tensor
    if hasattr(tensor, "to_local"):
        return Shard(local(tensor), even_borders(len(tensor), ranks.size))
    return tensor.detach()


def _shape(part: Tensor | Shard) -> list[int]:
    return [part.borders[-1], *part.rows.shape[1:]] if isinstance(part, Shard) else [*part.shape]


def _into_files(stem: str, parts: Tensors) -> dict[str, Tensors]:
    files: list[dict[str, Tensor | Shard]] = []
    held = _FILE_BYTES
    for name, part in parts.items():
        if held >= _FILE_BYTES:
            files, held = [*files, {}], 0
        files[-1][name] = part
        rows = part.rows if isinstance(part, Shard) else part
        held += torch.Size(_shape(part)).numel() * rows.element_size()
    return {f"{stem}-{index:05d}.safetensors": file for index, file in enumerate(files)}


def _write_files(folder: Path, files: Mapping[str, Tensors], ranks: Ranks) -> None:
    """In rounds: all ranks gather a file for each of them, and then write side by side."""
    names = list(files)
    for start in range(0, len(names), ranks.size):
        own = {}
        for writer, name in enumerate(names[start : start + ranks.size]):
            for key, whole in _gathered(files[name], ranks):
                if writer == ranks.rank:
                    own[key] = whole.contiguous().to("cpu", copy=True)  # Two may share memory.
        if own:
            with writing(file := folder / names[start + ranks.rank]):
                save_file(own, file, {"format": "pt"})
            unhide(file)
    ranks.traffic.pop("checkpoint", None)  # Saving is no part of the next step.


def _gathered(parts: Tensors, ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    for name, part in parts.items():
        if not isinstance(part, Shard):
            yield name, part
        elif ranks.size == 1:
            yield name, part.rows
        else:
            on_device = Shard(part.rows.to(ranks.device), part.borders)
            yield name, gather_rows([on_device], ranks, "checkpoint")[0]
