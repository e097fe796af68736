"""Finds the compiled files, and checks that they fit the installed torch without importing it."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

VERSION = "0.1.0"
REBUILD = (
    "Build it for this torch, in its checkout: pip install scikit-build-core && "
    "pip install --no-build-isolation --force-reinstall --no-deps ."
)


def find_built(pattern: str) -> Path | None:
    # An editable install keeps sources and libraries in different folders of one package.
    roots = sys.modules["minite"].__path__
    paths = (path for root in roots for path in Path(root).glob(f"lib/{pattern}"))
    return next(paths, None)


def check_torch() -> None:
    """Must come before a library loads: under another release, loading alone can crash."""
    record, torch = find_built("torch_release"), find_spec("torch")
    if record is None or torch is None or torch.origin is None:
        return
    version_file = Path(torch.origin).with_name("version.py").read_text()
    built_for, found = record.read_text(), re.search(r"__version__ = .(\d+\.\d+)", version_file)
    if found and found[1] != built_for:
        raise ImportError(
            f"minite was built for torch {built_for}, but torch {found[1]} is installed. {REBUILD}"
        )
