"""The scripts in examples/."""

import runpy
from pathlib import Path


def test_a_small_qwen3_learns_with_zero_gap(device, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/small_qwen3.py"))
    assert example["main"](str(tmp_path), f"device={device}") == 0
