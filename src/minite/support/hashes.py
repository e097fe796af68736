"""Checksums of files."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def hash_files(folder: Path, names: Iterable[str]) -> dict[str, str | None]:
    """Each file's SHA-256, or None if it is missing."""

    def digest(name: str) -> str | None:
        if not (folder / name).is_file():
            return None
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    names = list(names)
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(digest, names), strict=True))
