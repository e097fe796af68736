"""The layers depend one way only, and the package refuses a torch that it was not built for."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["format", "recipe", "kernels", "ops", "model", "sampler", "objective"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_only_those_above_it(layer):
    banned = set(LAYERS[LAYERS.index(layer) + 1 :])
    banned |= {"ATen", "c10", "torch"} if "ops" in banned else set()
    banned |= {"sampler"} if layer == "objective" else set()
    for file in (ROOT / "csrc" / layer).rglob("*.*"):
        assert not banned & set(re.findall(r'#include ["<](\w+)/', file.read_text())), file


def test_another_torch_is_named_at_import(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.1.2+cpu'\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT / "src")])}

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    message = r"minite was built for torch 2\.\d+, but torch 2\.1 is installed.*pip install"
    assert re.search(f"ImportError: {message}", python("-c", "import minite").stderr)
    command = python("-m", "minite", "doctor")
    assert command.returncode == 2 and re.match(f"error: {message}", command.stderr)
    assert python("-m", "minite", "--help").returncode == 0


def test_python_calls_the_core_through_typed_functions_alone():
    raw = r"torch\.(ops|classes)\.minite|_native\.(ops|classes)|_native import.*\b(ops|classes)\b"
    files = [path for path in (ROOT / "src").rglob("*.py") if path.parent.name != "_native"]
    assert files and [path for path in files if re.search(raw, path.read_text())] == []
