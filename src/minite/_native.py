"""Loads the compiled libraries, which register `torch.ops.minite` and `torch.classes.minite`."""

import sys
from pathlib import Path

import torch

import minite
from minite.errors import InputError

_REBUILD = "Reinstall minite with this torch: pip install --no-build-isolation --force-reinstall ."


def _find(name: str) -> Path | None:
    # An editable install keeps sources and libraries in different folders of one package.
    paths = (path for root in minite.__path__ for path in Path(root).glob(f"lib/lib{name}.*"))
    return next(paths, None)


def _load(path: Path) -> None:
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise ImportError(
            f"{path.name} does not load with torch {torch.__version__} "
            f"({error.__cause__ or error}). {_REBUILD}"
        ) from None


def _load_libraries() -> None:
    core = _find("minite_core")
    if core is None:
        raise ImportError("minite's C++ core is not built. Run `make build`, or `pip install .`")
    _load(core)
    built_for = torch.ops.minite.built_for_torch()
    if built_for.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise ImportError(
            f"minite was built for torch {built_for}, but this is {torch.__version__}. {_REBUILD}"
        )
    cuda = _find("minite_cuda")
    if cuda is not None and torch.cuda.is_available():
        _load(cuda)


_load_libraries()
ops = torch.ops.minite
classes = torch.classes.minite


def resolve_device(device: torch.device | str) -> torch.device:
    """The device with its index filled in. "auto" takes a GPU if minite can use one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and _find("minite_cuda") else "cpu"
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
