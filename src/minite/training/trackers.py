"""Copies of the metrics for TensorBoard and Weights & Biases."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from minite.support.errors import InputError
from minite.training.config import LogOptions

Track = Callable[[int, dict[str, float]], None]


def require_wandb() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise InputError("log.wandb is set, but Weights & Biases is missing: pip install wandb")


def open_trackers(
    log: LogOptions, folder: Path, manifest: dict[str, Any], step: int, resources: ExitStack
) -> list[Track]:
    """For a run that goes on after `step`."""
    opening = [wandb(log.wandb, folder, manifest)] if log.wandb else []
    if log.tensorboard and importlib.util.find_spec("tensorboardX"):
        opening.append(tensorboard(folder / "tensorboard", step + 1 if step else 0))
    elif log.tensorboard:
        print("no TensorBoard log: tensorboardX is not installed", file=sys.stderr)
    return [resources.enter_context(tracker) for tracker in opening]


@contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Track]:
    from tensorboardX import SummaryWriter

    # `purge_step` hides what an earlier process logged after its last checkpoint.
    with SummaryWriter(str(folder), purge_step=first_step, flush_secs=30) as writer:

        def track(step: int, figures: dict[str, float]) -> None:
            for name, value in figures.items():
                writer.add_scalar(name.replace("_", "/", 1), value, step)

        yield track


@contextmanager
def wandb(project: str, folder: Path, manifest: dict[str, Any]) -> Iterator[Track]:
    import wandb

    try:
        run = wandb.init(
            project=project,
            name=folder.resolve().name,
            id=manifest["id"],
            resume="allow",
            dir=folder,
            config=manifest["config"],
        )
    except wandb.Error as error:
        raise InputError(f"log.wandb: {error}") from error
    with run:
        # Its own step counter cannot go back, as a resumed run does.
        run.define_metric("*", step_metric="step")
        yield lambda step, figures: run.log({"step": step, **figures})
