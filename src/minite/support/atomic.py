"""Writes and removes files and folders so that a kill never leaves half of one under its name."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STORAGE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in the error of a full or failing disk, which by itself names no file."""
    try:
        yield
    except Exception as error:
        # safetensors raises a type of its own, with the number in Rust's words.
        in_rust = re.search(r"\(os error (\d+)\)", str(error))
        number = int(in_rust[1]) if in_rust else getattr(error, "errno", None)
        if number not in _STORAGE_FAULTS:
            raise
        name = re.sub(r"\.([^/]+)\.partial(?=/|$)", r"\1", str(path))
        raise OSError(
            f"could not write {name}: {os.strerror(number)}. What was saved earlier is whole: "
            "make room, and run the same command again."
        ) from error


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path for a file or folder, which takes the place of `target` once it is whole on disk."""
    draft = target.with_name(f".{target.name}.partial")
    delete(draft)
    try:
        with writing(target):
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


def unhide(file: Path) -> None:
    """safetensors makes private files, which a server under another account could not read."""
    file.chmod(file.parent.stat().st_mode & 0o666)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
