"""Copies of the metrics for TensorBoard and Weights & Biases."""

import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from minite.support.atomic import writing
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
    """Not SummaryWriter: a full disk ends its thread, and the next call then waits for ever."""
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import RecordWriter
    from tensorboardX.summary import scalar

    # TensorBoard reads a folder's files in the order of their names.
    file = folder / f"events.out.tfevents.{time.time():.6f}"

    def write(step: int, contents: list[dict[str, Any]]) -> None:
        with writing(file):
            for content in contents:
                events.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
            events.flush()

    def track(step: int, figures: dict[str, float]) -> None:
        write(step, [{"summary": scalar(k.replace("_", "/", 1), v)} for k, v in figures.items()])

    with writing(file):
        folder.mkdir(exist_ok=True)
        events = RecordWriter(str(file.resolve()))
    try:
        # A new start hides what an earlier process logged after its last checkpoint.
        start = SessionLog(status=SessionLog.START)
        write(first_step, [{"file_version": "brain.Event:2"}, {"session_log": start}])
        yield track
    finally:
        with suppress(OSError):  # Every write was flushed, so this fault has been raised already.
            events.close()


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
