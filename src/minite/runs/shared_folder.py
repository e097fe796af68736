"""A run's folder among several ranks: all read it, and rank 0 keeps it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from minite.distributed.ranks import Ranks
from minite.runs.folder import RunFolder
from minite.support.atomic import replacing
from minite.support.errors import InputError


class FollowedFolder(RunFolder):
    """The folder as the other ranks have it: what they would write, rank 0 writes."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        yield

    def write_manifest(self, content: dict[str, Any]) -> None:
        pass

    def append(self, log: str, *lines: dict[str, Any]) -> None:
        pass

    def copy_logs(self, other: RunFolder, step: int) -> None:
        pass

    def rewind_logs(self, step: int) -> None:
        pass


def check_shared(folder: RunFolder, ranks: Ranks) -> None:
    """Raises unless all ranks see the folder that rank 0 has made."""
    if ranks.size == 1:
        return
    mark = folder.path / ranks.gather(f".seen-{uuid.uuid4().hex}")[0]
    ranks.on_leader(mark.touch)
    seen = ranks.gather(mark.exists())
    ranks.on_leader(mark.unlink)
    if not all(seen):
        raise InputError(
            f"rank {seen.index(False)} does not see what rank 0 writes to out={folder.path}. "
            "Choose a folder on a file system that all hosts share."
        )


@contextmanager
def replacing_together(target: Path, ranks: Ranks) -> Iterator[Path]:
    """A folder for all ranks to write to, which takes the place of `target` once all have."""
    with replacing(target) if ranks.leads else nullcontext(target) as draft:
        if ranks.leads:
            draft.mkdir(parents=True)
        yield target.with_name(ranks.gather(draft.name)[0])
        ranks.wait()
