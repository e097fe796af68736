"""`minite train` and `minite sft`."""

import os
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from minite.cli.common import Json, Settings, print_json
from minite.support.terminal import printable

Show = Annotated[bool, typer.Option("--show", help="Print every setting and stop.")]


def train(settings: Settings = None, show: Show = False, as_json: Json = False) -> None:
    """Train a model with GRPO. The same command again resumes the run.

    \b
    minite train model.path=Qwen/Qwen3-0.6B data.path=train.jsonl reward=math out=runs/first
    """
    import yaml

    from minite.training.config import TrainConfig

    config = TrainConfig.from_words(settings or [])
    if show:
        print(yaml.safe_dump(asdict(config), sort_keys=False), end="")
        return
    summary = run_training(config)
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print_json(summary)
    else:
        gap = f", largest gap {summary['gap_max_abs']:g}" if config.algorithm != "sft" else ""
        print(f"{summary['steps']} steps{gap}")
        print(f"the model is in {summary['model']}")


def sft(settings: Settings = None, show: Show = False, as_json: Json = False) -> None:
    """Fine-tune a model on given answers. It takes the settings of `train`, and resumes alike.

    \b
    minite sft model.path=Qwen/Qwen3-0.6B data.path=chats.jsonl epochs=2 optim.lr=1e-5 out=runs/sft
    """
    train([*(settings or []), "algorithm=sft"], show, as_json)


def run_training(config: Any) -> dict[str, Any]:
    """A stopped run exits as its signal would have made it, so that no script takes it for done."""
    from minite.training.health import CannotLearn
    from minite.training.loop import train
    from minite.training.signals import Stopped

    try:
        return train(config)
    except Stopped as stop:
        raise typer.Exit(128 + stop.signal_number) from None
    except CannotLearn as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        raise typer.Exit(1) from None
