"""Reads JSON Lines, JSON, Parquet, CSV and TSV files as a stream of records."""

import contextlib
import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from minite.support.errors import InputError
from minite.support.text import fold, open_bytes, open_text

# Where a record is, as "line 7" or "record 7", and the record.
Located = tuple[str, dict[str, Any]]
Loads = Callable[[str], Any]

MAX_RECORD_CHARS = 1 << 26
MAX_DOCUMENT_CHARS = 1 << 30
_MAX_LINES_ABOVE_HEADER = 20
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"})
_MESSAGE_EXTRAS = {"name", "weight", "tool_calls"}
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


class Row(dict[str, Any]):
    """A record with what a dict cannot tell. Every value of a table's is text."""

    delimiter = ""
    repeated: Collection[str] = ()
    """Names that stand twice with different values."""


def _row(pairs: list[tuple[str, Any]]) -> Row:
    row = Row(pairs)
    if len(row) < len(pairs):
        row.repeated = {name for name, value in pairs if row[name] != value}
    return row


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    plain = dict(pairs)
    return plain if len(plain) == len(pairs) else _row(pairs)


def read_records(
    path: Path, header_hints: Collection[str], quick_loads: Loads | None = None
) -> Iterator[Located]:
    """The format is told from the content. A table's header is the row that has a hinted name.

    `quick_loads` gets the first try at each line of JSON.
    """
    with open_bytes(path) as file:
        if file.read(4) == b"PAR1":
            yield from _read_parquet(path, file)
            return
    with open_text(path) as text:
        named_table = bool({".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes})
        named_json = "json" in "".join(path.suffixes).lower()
        looks_like_json = text.read(4096).lstrip().startswith(("{", "["))
        text.seek(0)
        if named_json or (looks_like_json and not named_table):
            yield from _read_json(path, text, quick_loads)
        else:
            yield from _read_table(path, text, {fold(hint) for hint in header_hints})


def _read_parquet(path: Path, file: io.BufferedIOBase) -> Iterator[Located]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=4096)
        rows = (
            _json_object(list(zip(batch.schema.names, values, strict=True)))
            for batch in batches
            for values in zip(*(column.to_pylist() for column in batch.columns), strict=True)
        )
        for number, row in enumerate(rows, 1):
            yield f"record {number}", row
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _read_json(path: Path, text: TextIO, quick_loads: Loads | None) -> Iterator[Located]:
    for line, value in _json_values(path, text, quick_loads):
        value = _unwrap(value)
        is_array = isinstance(value, list) and not _is_chat(value)
        for number, record in enumerate(value if is_array else [value], 1):
            where = f"record {number}" if is_array else f"line {line}"
            if _is_chat(record):
                record = {"messages": record}
            if not isinstance(record, dict):
                raise InputError(f"{path}, {where}: expected a JSON object, got {record!r:.60}")
            yield where, record


def _is_chat(value: Any) -> bool:
    """A list of messages is one record, and no array of them."""
    first = value[0] if isinstance(value, list) and value else None
    if not (isinstance(first, dict) and first.keys() - _MESSAGE_EXTRAS in _MESSAGE_KEYS):
        return False
    return str(first.get("role", first.get("from"))).lower() in ("system", "user", "human")


def _unwrap(value: Any) -> Any:
    """The records inside `{"data": [...]}`, or in the columns that pandas writes by default."""
    if not (isinstance(value, dict) and value):
        return value
    inner, first = value.get("data"), next(iter(value.values()))
    if isinstance(inner, list) and inner and isinstance(inner[0], dict) and "role" not in inner[0]:
        beside = {fold(name) for name in value} - {"data", "schema", "version", "metadata"}
        return value if beside else inner
    is_column = isinstance(first, dict) and first and all(map(str.isdecimal, first))
    if is_column and all(isinstance(column, dict) for column in value.values()):
        return [{name: column.get(row) for name, column in value.items()} for row in first]
    return value


def _json_values(path: Path, text: TextIO, quick_loads: Loads | None) -> Iterator[tuple[int, Any]]:
    """Top-level values with their lines. The file streams for as long as each line is one value."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_json_object)

    def loads(content: str) -> Any:
        if quick_loads:
            with contextlib.suppress(ValueError):
                return quick_loads(content)
        return decoder.decode(content)

    for line, content in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS), ""), 1):
        if content.isspace():
            continue
        if len(content) == MAX_RECORD_CHARS and not content.lstrip().startswith("["):
            raise _too_long(path, line)
        try:
            value = loads(content)
        except (ValueError, RecursionError):
            content += text.read(MAX_DOCUMENT_CHARS)
            if len(content) > MAX_DOCUMENT_CHARS:
                raise InputError(
                    f"{path}, line {line}: not one whole JSON value. A file of more than "
                    f"{MAX_DOCUMENT_CHARS:,} characters must have one record on each line."
                ) from None
            yield from _spread_json_values(path, content, line, decoder)
            return
        yield line, value


def _spread_json_values(
    path: Path, content: str, first_line: int, decoder: json.JSONDecoder
) -> Iterator[tuple[int, Any]]:
    line, start, end = first_line, 0, 0
    while (gap := _BETWEEN_VALUES.match(content, end)) and gap.end() < len(content):
        line += content.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            near = content[error.pos : error.pos + 20].partition("\n")[0]
            raise InputError(
                f"{path}, line {line}: not valid JSON ({error.msg}: "
                f"line {first_line + error.lineno - 1}, column {error.colno}, at {near!r}). "
                "JSON allows no comments, code fences or commas after the last item."
            ) from error
        except RecursionError as error:
            raise InputError(f"{path}, line {line}: the JSON is nested too deeply") from error
        except ValueError as error:
            limit = f"{sys.get_int_max_str_digits():,} digits. Put quotes around it"
            raise InputError(f"{path}, line {line}: a number has more than {limit}.") from error
        yield line, value


def _read_table(path: Path, text: TextIO, hints: set[str]) -> Iterator[Located]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    top = list(itertools.islice(_lines(path, text), _MAX_LINES_ABOVE_HEADER + 1))
    skipped, delimiter = _find_header(top, hints)
    plain = delimiter == "\t" and not _quotes_are_csv(_lines(path, text, skipped))
    lines = _lines(path, text, skipped)
    quoting: Any = csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL
    rows = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting
    )
    line = skipped + 1
    try:
        header = next(rows, [])
        line = skipped + rows.line_num + 1
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: {len(row)} cells under a header of {len(header)}. "
                    f"Put quotes around text that holds {delimiter!r}."
                )
            if row != header and any(cell.strip() for cell in row):
                record = _row(list(zip(header, row, strict=False)))
                record.delimiter = delimiter
                yield f"line {line}", record
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: not valid CSV ({error})") from error


def _quotes_are_csv(lines: Iterator[str]) -> bool:
    """In plain TSV a quote is a character like any other, even at the start of a cell."""
    try:
        for _ in csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True):
            pass
    except csv.Error:
        return False
    return True


def _lines(path: Path, text: TextIO, skipped: int = 0) -> Iterator[str]:
    text.seek(0)
    for line, content in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS), ""), 1):
        if len(content) == MAX_RECORD_CHARS:
            raise _too_long(path, line)
        if line > skipped:
            yield content


def _too_long(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: a record must be under {MAX_RECORD_CHARS:,} characters"
    )


def _find_header(lines: list[str], hints: set[str]) -> tuple[int, str]:
    """How many lines lie above the header, and its delimiter."""
    best = (False, 0, 0, ",")
    for index, line in enumerate(lines):
        for delimiter in ",\t;|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            hinted = any(fold(cell) in hints for cell in cells)
            if (hinted or index == 0) and (hinted, len(cells)) > best[:2]:
                best = (hinted, len(cells), index, delimiter)
        if best[0] and best[1] > 1:
            break
    return best[2:]
