"""Makes a wheel depend on the torch release that it was built against.

LibTorch's C++ interface changes with each minor release, so no other would load it.
"""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    major, minor = map(int, version("torch").split(".")[:2])
    if (major, minor) < (2, 9):
        raise RuntimeError(f"minite needs torch 2.9 or later, but {version('torch')} is installed")
    return {"dependencies": [f"torch=={major}.{minor}.*"]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}
