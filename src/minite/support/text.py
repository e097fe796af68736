"""Opens text files as people save them: gzipped or not, in any of the usual encodings."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from minite.support.errors import InputError

_CHUNK_BYTES = 1 << 20


def require_file(path: str | Path, what: str) -> Path:
    file = Path(path).expanduser()
    if not file.is_file():
        problem = "is not a regular file" if file.exists() else "does not exist"
        raise InputError(f"the {what} {path} {problem}")
    return file


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with path.open("rb") as plain:
            yield gzip.GzipFile(fileobj=plain) if plain.peek(2).startswith(b"\x1f\x8b") else plain
    except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged, or is not a text file: {error}") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file's text, without a byte-order mark and with every line ending in a plain newline."""
    with open_bytes(path) as raw:
        encoding = _detect_encoding(raw)
        raw.seek(0)
        with io.TextIOWrapper(cast(BinaryIO, raw), encoding) as text:
            yield text


def _detect_encoding(raw: io.BufferedIOBase) -> str:
    chunk = raw.read(_CHUNK_BYTES)
    if chunk.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 in chunk[:2]:
        return "utf-16-be" if chunk[0] == 0 else "utf-16-le"
    decoder = codecs.getincrementaldecoder("utf-8")()
    # Once a file has shown real UTF-8, a bad byte is damage. Reading it all as Windows-1252 would
    # garble the rest in silence.
    seen_utf8 = False
    try:
        while chunk:
            seen_utf8 |= not decoder.decode(chunk).isascii()
            chunk = raw.read(_CHUNK_BYTES)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        if not seen_utf8 and error.object[: error.start].isascii():
            return "cp1252"
    return "utf-8-sig"


def fold(name: str) -> str:
    """The form in which keys and column names are compared."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
