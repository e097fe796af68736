"""Writes and removes files and folders so that a kill never leaves half of one under its name."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path for a file or folder, which takes the place of `target` once it is whole on disk."""
    draft = target.with_name(f".{target.name}.partial")
    delete(draft)
    try:
        yield draft
        for path in (*draft.rglob("*"), draft):
            flush(path)
        if target.is_dir():
            discard(target)
        draft.replace(target)
        flush(target.parent)
    finally:
        delete(draft)


def discard(folder: Path) -> None:
    """Renames first, so that a kill cannot leave half a folder under its real name."""
    doomed = folder.with_name(f".{folder.name}.old.partial")
    delete(doomed)
    delete(folder.rename(doomed))


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
