"""The model that an adapter was trained on: knowing it by its files, and finding it again."""

import functools
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from minite.model import files, rounding
from minite.support.errors import InputError
from minite.support.hashes import hash_files

VARIABLE = "MINITE_LORA_BASE"

_IN_HUB_CACHE = re.compile(r".*/models--([^/]+)/snapshots/(\w+)")


@dataclass(frozen=True)
class Base:
    folder: Path
    sha256: str
    """Over its weights and its rounding tables."""

    @classmethod
    def at(cls, folder: Path) -> Self:
        folder = folder.resolve()
        paths = [*files.weight_paths(folder), folder / rounding.FILE]
        stamps = {str(p.relative_to(folder)): _stamp(p) for p in paths if p.exists()}
        return cls(folder, _hash(folder, tuple(stamps.items())))

    @classmethod
    def find(cls, adapter: Path, record: dict[str, str]) -> Self:
        """From what `record_for` gave."""
        changed = []
        for folder in _places(adapter, record):
            if (folder / files.WEIGHTS).exists() or (folder / files.INDEX).exists():
                if (base := cls.at(folder)).sha256 == record["sha256"]:
                    return base
                changed.append(folder)
        problem = (
            f"the weights in {changed[0]} are not those that it was trained on"
            if changed
            else f"its base is no longer in {record['folder']}"
        )
        named = f", which now names {os.environ[VARIABLE]}" if os.environ.get(VARIABLE) else ""
        raise InputError(
            f"{adapter} holds only adapters, and {problem}. Restore the base, or name the folder "
            f"that has it in {VARIABLE}{named}"
        )

    @property
    def on_hub(self) -> tuple[str, str] | None:
        """Its name and revision, if it was downloaded."""
        match = _IN_HUB_CACHE.fullmatch(str(self.folder))
        return (match[1].replace("--", "/"), match[2]) if match else None

    def record_for(self, adapter: Path) -> dict[str, str]:
        relative = os.path.relpath(self.folder, adapter.resolve())
        record = {"sha256": self.sha256, "folder": str(self.folder), "relative": relative}
        return record | dict(zip(("name", "revision"), self.on_hub or (), strict=False))


def _places(adapter: Path, record: dict[str, str]) -> Iterator[Path]:
    """The relative path finds a base that has moved with its adapter, as a warm start's does."""
    if named := os.environ.get(VARIABLE):
        yield Path(named).expanduser()
    yield (adapter.resolve() / record["relative"]).resolve()
    yield Path(record["folder"])
    if "name" in record:
        yield files.find_folder(record["name"], revision=record.get("revision"))


def _stamp(path: Path) -> tuple[int, ...]:
    facts = path.stat()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


@functools.cache
def _hash(folder: Path, stamps: tuple[tuple[str, object], ...]) -> str:
    """A command may open one base many times. It reads it again only if a file has been touched."""
    digests = hash_files(folder, [name for name, _ in stamps])
    return hashlib.sha256(" ".join(map(str, digests.values())).encode()).hexdigest()
