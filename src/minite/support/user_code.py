"""Loads what a user names as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from minite.support.errors import InputError, suggest
from minite.support.text import require_file

_PACKAGE = Path(__file__).resolve().parents[1]


def load(name: str, kind: str, noun: str = "function") -> tuple[Any, dict[str, str]]:
    """The object, and the digests of its files. It is a callable, or a dict of them."""
    source, colon, attribute = name.rpartition(":")
    if not colon:
        raise InputError(f"the {kind} '{name}' must be file.py:{noun} or package.module:{noun}")
    file = require_file(source, f"{kind} file") if source.endswith(".py") else None
    before = set(sys.modules)
    _search_in(file.resolve().parent if file else os.getcwd())
    try:
        module = _import_file(file) if file else importlib.import_module(source)
        # A lazy module imports the function only now.
        has_it = hasattr(module, attribute.partition(".")[0])
        found = attrgetter(attribute)(module) if has_it else None
    except (Exception, SystemExit) as error:
        raise InputError(f"importing the {kind} {source} raised {describe(error)}") from error
    members = found.values() if found and isinstance(found, dict) else [found]
    if not all(map(callable, members)):
        known = [key for key, value in vars(module).items() if callable(value)]
        known += getattr(module, "__all__", [])
        raise InputError(f"{source} has no {noun} '{attribute}'. {suggest(attribute, known)}")
    imported = [sys.modules[key] for key in sys.modules.keys() - before]
    return found, _digests(module if file else inspect.getmodule(found) or module, imported)


def describe(error: BaseException) -> str:
    """With its place, if that is in the user's code."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(frame.filename).is_relative_to(_PACKAGE) or frame.filename.startswith("<")
    place = "" if ours else f" ({frame.filename}, line {frame.lineno})"
    text = str(error) or ("out of memory" if isinstance(error, MemoryError) else "")
    return f"{type(error).__name__}: {text}{place}"


def _search_in(folder: Path | str) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(file: Path) -> ModuleType:
    """Once for each version of a file, and under the same name in every process."""
    version = hashlib.sha256(bytes(file.resolve()) + file.read_bytes()).hexdigest()
    name = f"minite_user_{version[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _digests(module: ModuleType, imported: Sequence[ModuleType]) -> dict[str, str]:
    """Of the module and of what it imported from its folder. minite's own code has none."""
    paths = [vars(one).get("__file__") for one in (module, *imported) if hasattr(one, "__dict__")]
    if not paths[0]:
        return {}
    folder = Path(paths[0]).resolve().parent
    digests = {}
    for path in sorted({Path(path).resolve() for path in paths if isinstance(path, str)}):
        if path.is_relative_to(folder) and path.is_file() and not path.is_relative_to(_PACKAGE):
            name = path.relative_to(folder)
            # An environment or a Python may lie below the folder too.
            if not any(re.fullmatch(r"site-packages|python3\.\d+", part) for part in name.parts):
                digests[str(name)] = hashlib.sha256(path.read_bytes()).hexdigest()
    return digests
