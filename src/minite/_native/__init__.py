"""Loads the compiled libraries, which register `torch.ops.minite` and `torch.classes.minite`.

The modules of this package give each C++ entry point one typed function or method. The rest of
minite calls those, and never `ops` or `classes`.
"""

import sys
from pathlib import Path

import torch

from minite.support.build import REBUILD, check_torch, find_built
from minite.support.errors import InputError

_CORE, _CUDA = "libminite_core.*", "libminite_cuda.*"


def _load(path: Path) -> None:
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise ImportError(
            f"{path.name} does not load with torch {torch.__version__} "
            f"({error.__cause__ or error}). {REBUILD}"
        ) from None


def _load_libraries() -> None:
    core = find_built(_CORE)
    if core is None:
        raise ImportError("minite's C++ core is not built. Run `make build`, or `pip install .`")
    check_torch()
    _load(core)
    cuda = find_built(_CUDA)
    if cuda is not None and torch.cuda.is_available():
        _load(cuda)


_load_libraries()
ops = torch.ops.minite
classes = torch.classes.minite


def resolve_device(device: torch.device | str) -> torch.device:
    """The device with its index filled in. "auto" takes a GPU if minite can use one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and find_built(_CUDA) else "cpu"
        if device == "cpu" and torch.cuda.is_available():
            print("warning: using the CPU, as minite was built without nvcc", file=sys.stderr)
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got '{device}'")
    if resolved.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (resolved.index or 0) >= count:
        raise InputError(f"device '{device}' was asked for, but torch sees {count} GPUs: use cpu")
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    return torch.device("cuda", index)
