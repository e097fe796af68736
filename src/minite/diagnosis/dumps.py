"""Reads other frameworks' rollouts as records, one for each response."""

import pickle
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from minite.data.records import Located, read_records
from minite.support.errors import InputError
from minite.support.text import fold, require_file

_PARQUET_BATCH_ROWS = 128


def read_dump(path: str | Path, fields: Collection[str]) -> Iterator[Located]:
    """Names are folded, and values are lists, arrays or numbers. `fields` spares reading others."""
    file = require_file(path, "rollout file")
    readers = {".pt": _read_torch, ".safetensors": _read_safetensors, ".parquet": _read_parquet}
    names: dict[str, str] = {}
    for where, record in readers.get(file.suffix.lower(), _read_text)(file, fields):
        for name in record.keys() - names.keys():
            names[name] = fold(str(name))
        yield where, {names[name]: value for name, value in record.items()}


def _read_text(path: Path, fields: Collection[str]) -> Iterator[Located]:
    # It reads floats several times faster. Prompts cannot use it: it rounds very long integers.
    try:
        from orjson import loads
    except ImportError:
        return read_records(path, fields)
    return read_records(path, fields, loads)


def _read_torch(path: Path, fields: Collection[str]) -> Iterator[Located]:
    """slime's two layouts, a list of records, or a dict of columns."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds more than tensors and plain data, or is damaged. It is not loaded, "
            "since that could run code. Save the log-probs as tensors or lists."
        ) from error
    except Exception as error:  # A cut or foreign file can fail anywhere in the unpickler.
        raise InputError(f"{path} is not a readable torch file: {error!s:.200}") from error
    if isinstance(content, Mapping):
        content = content.get("samples", content.get("rollout_data", content))
    if isinstance(content, Mapping):
        yield from _rows(path, content, fields)
    elif isinstance(content, list) and all(isinstance(record, Mapping) for record in content):
        for number, record in enumerate(content, 1):
            yield f"record {number}", {name: _plain(value) for name, value in record.items()}
    else:
        raise InputError(f"{path} holds neither records nor columns")


def _read_safetensors(path: Path, fields: Collection[str]) -> Iterator[Located]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            columns = {n: file.get_tensor(n) if fold(n) in fields else None for n in names}
    except SafetensorError as error:
        raise InputError(f"{path} is not a readable safetensors file: {error}") from error
    yield from _rows(path, columns, fields)


def _read_parquet(path: Path, fields: Collection[str]) -> Iterator[Located]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        names = file.schema_arrow.names
        wanted = [name for name in names if fold(name) in fields]
        number = 0
        for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=wanted or names[:1]):
            columns = {name: batch[name].to_numpy(zero_copy_only=False) for name in wanted}
            for row in range(len(batch)):
                number += 1
                values = {name: column[row] for name, column in columns.items()}
                yield f"record {number}", dict.fromkeys(names) | values
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _rows(path: Path, content: Mapping[str, Any], fields: Collection[str]) -> Iterator[Located]:
    columns = {
        name: _plain(value)
        for name, value in content.items()
        if fold(str(name)) in fields and _is_column(value)
    }
    sizes = {name: len(column) for name, column in columns.items()}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"'{name}' has {size}" for name, size in sizes.items())
        raise InputError(f"{path}: the fields differ in their number of responses: {listed}")
    # With no known field, one empty record lets the caller name those that the file has.
    for row in range(max(sizes.values(), default=1)):
        values = {name: _plain(column[row]) for name, column in columns.items()}
        yield f"record {row + 1}", dict.fromkeys(content) | values


def _is_column(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, torch.Tensor) and value.ndim > 0)


def _plain(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).detach().numpy()
