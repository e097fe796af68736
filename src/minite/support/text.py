"""Opens text files as people save them: gzipped or not, in any of the usual encodings."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from minite.support.errors import InputError
from minite.support.terminal import warn

_SAMPLE_BYTES = 1 << 16


def require_file(path: str | Path, what: str) -> Path:
    # Unlike Path's methods, these do not raise for `~nobody` or for a name that is too long.
    file = Path(os.path.expanduser(path))
    if not os.path.isfile(file):
        problem = "is not a regular file" if os.path.exists(file) else "does not exist"
        raise InputError(f"the {what} {path} {problem}")
    return file


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with path.open("rb") as plain:
            yield gzip.GzipFile(fileobj=plain) if plain.peek(2).startswith(b"\x1f\x8b") else plain
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged: {error}") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file's text, without a byte-order mark and with every line ending in a plain newline."""
    with open_bytes(path) as raw:
        encoding = _encoding(raw)
        raw.seek(0)
        advice = "Save it as UTF-8"
        if not encoding.startswith("utf"):
            warn(f"reading {path} in the encoding {encoding}. {advice} if that is wrong.")
        try:
            with io.TextIOWrapper(cast(BinaryIO, raw), encoding) as text:
                yield text
        except UnicodeError as error:
            raise InputError(
                f"{path} is damaged, or its encoding is not {encoding} ({error}). {advice}."
            ) from error


def _encoding(raw: io.BufferedIOBase) -> str:
    """The standard library knows Unicode's forms, and chardetng the code pages."""
    if (marked := json.detect_encoding(raw.read(4))) != "utf-8":
        return marked
    raw.seek(0)
    # Only the first telling line is asked about. A later bad byte in UTF-8 is then an error, and no
    # reason to garble the whole file.
    lines = iter(lambda: raw.readline(_SAMPLE_BYTES), b"")
    if not (line := next((line for line in lines if not line.isascii()), None)):
        return "utf-8"
    from chardetng_py import EncodingDetector

    detector = EncodingDetector()
    detector.feed(line, last=len(line) < _SAMPLE_BYTES)
    # A Western domain settles close calls, such as a lone `£`, for Windows-1252.
    return detector.guess(tld=b"fr", allow_utf8=True).lower().replace("windows-874", "cp874")


def fold(name: str) -> str:
    """The form in which keys and column names are compared."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
