"""Keeps a running run from deleting a checkpoint that another command is reading.

A hold is a shared lock on the folder, which the kernel lifts however its process ends.
"""

import contextlib
import fcntl
import os
from pathlib import Path

from minite.support.atomic import discard

_held: dict[Path, int] = {}


def hold(checkpoint: Path) -> None:
    """Lasts until `release`, as a command may come back to the files at any time."""
    release(checkpoint)
    # The caller reports a folder that has gone, and a file system without locks still reads.
    with contextlib.suppress(OSError):
        _held[checkpoint.resolve()] = descriptor = os.open(checkpoint, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def release(checkpoint: Path | None = None) -> None:
    """Ends this process's hold on one checkpoint, or on all."""
    for path in [checkpoint.resolve()] if checkpoint else list(_held):
        if path in _held:
            os.close(_held.pop(path))


def discard_unless_held(checkpoint: Path) -> None:
    release(checkpoint)
    descriptor = os.open(checkpoint, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            pass  # A file system that cannot lock a folder must not fill up for that.
        discard(checkpoint)
    finally:
        os.close(descriptor)
