"""The file in which a model's rounding tables lie beside its weights. See docs/warm-start.md."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from minite.support.atomic import unhide, writing
from minite.support.errors import InputError

FILE = "rounding.tables"
"""In the safetensors format, under a name that other engines do not take for weights."""

Tables = Mapping[str, Tensor]
"""Under the name of each GEMM's first parameter."""


def read_tables(folder: Path) -> dict[str, Tensor]:
    try:
        return load_file(folder / FILE) if (folder / FILE).exists() else {}
    except SafetensorError as error:
        raise InputError(
            f"{folder / FILE} is damaged ({error}). Restore it, or delete it for plain rounding"
        ) from None


def write_tables(folder: Path, tables: Tables) -> None:
    (folder / FILE).unlink(missing_ok=True)
    if tables:
        with writing(folder / FILE):
            save_file({name: table.cpu() for name, table in tables.items()}, folder / FILE)
        unhide(folder / FILE)
