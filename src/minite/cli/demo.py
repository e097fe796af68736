"""`minite demo`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from minite.cli.common import Json, print_json
from minite.cli.train import run_training
from minite.demo import HELD_OUT, SETTINGS, arithmetic_problems
from minite.support.errors import InputError


def demo(
    settings: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    as_json: Json = False,
) -> None:
    """Train SmolLM2-135M-Instruct on arithmetic in NVFP4, in minutes and without a GPU.

    It takes the settings of `minite train`, such as out=DIR or recipe=bf16.
    """
    from minite.training.config import TrainConfig

    chosen = [*SETTINGS, "out=runs/demo", *(settings or [])]
    folder = Path(TrainConfig.load(None, [*chosen, "data.path=later"]).out).expanduser()
    problems = arithmetic_problems()
    train = _write(folder / "train.jsonl", problems[HELD_OUT:])
    held_out = _write(folder / "held_out.jsonl", problems[:HELD_OUT])
    config = TrainConfig.load(None, [f"data.path={train}", f"eval.path={held_out}", *chosen])
    summary = run_training(config)
    if as_json:
        print_json(summary)
        return
    if "eval_first" in summary:
        print(f"accuracy on held-out prompts before: {summary['eval_first']:.1%}")
        print(f"accuracy on held-out prompts after:  {summary['eval_last']:.1%}")
    print(f"largest sampler-learner gap in {summary['steps']} steps: {summary['gap_max_abs']:g}")
    print(f"to see the curves and answers: minite report {config.out}")


def _write(file: Path, rows: list[dict[str, str]]) -> Path:
    """A file of this name that holds something else is the user's, and stays."""
    text = "".join(json.dumps(row) + "\n" for row in rows).encode()
    if file.exists() and not text.startswith(file.read_bytes()):
        raise InputError(f"{file} exists and is not the demo's. Choose another out.")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text)
    return file
