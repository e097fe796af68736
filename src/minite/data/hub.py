"""Hugging Face data sets, by name or as a folder, through the `datasets` library."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from minite.data.records import Located
from minite.support.errors import InputError
from minite.support.terminal import can_set, named

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDINGS = (".json", ".jsonl", ".ndjson", ".parquet", ".csv", ".tsv", ".txt", ".gz")


def is_dataset(path: str) -> bool:
    """A folder, or an `owner/name` that cannot be a mistyped file."""
    local = os.path.expanduser(path)
    if os.path.exists(local):
        return os.path.isdir(local)
    return bool(_NAME.fullmatch(path)) and not path.lower().endswith(_FILE_ENDINGS)


def read_dataset(path: str, subset: str | None, split: str) -> Iterator[Located]:
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"{path} is not a file. To read it as a Hugging Face data set: pip install datasets"
        ) from error
    folder = Path(path).expanduser()
    try:
        if (folder / "dataset_dict.json").is_file():
            rows = datasets.load_from_disk(str(folder))[split]
        elif (folder / "state.json").is_file():
            rows = datasets.load_from_disk(str(folder))
        else:
            rows = datasets.load_dataset(str(folder), subset, split=split)
    except Exception as error:  # The library has an error class for each way to fail.
        reason = " ".join(str(error).split())
        settings = " and ".join(map(named, filter(can_set, ("data.subset", "data.split"))))
        advice = f"see {settings}" if settings else "save the rows that you want as a file"
        raise InputError(
            f"{path} is not a file, and its split '{split}' did not load as a Hugging Face data "
            f"set ({advice}): {reason:.400}"
        ) from error
    for number, row in enumerate(rows, 1):
        yield f"record {number}", row
