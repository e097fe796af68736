"""Checkpoints: the FP32 masters, the optimiser's moments and the run's progress."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from minite.errors import InputError
from minite.training.folder import RunFolder, discard, read_versioned, replacing, write_versioned
from minite.training.learner import Learner

# A shard passes through host memory whole.
_SHARD_BYTES = 1 << 30


@dataclass
class Progress:
    """Data order and random draws are functions of these and the seed, so they need no state."""

    step: int = 0
    position: int = 0
    """How many prompts have been drawn."""


def find_checkpoints(folder: RunFolder) -> list[Path]:
    """Oldest first. A checkpoint has its name only once it is whole."""
    numbered = [path for path in folder.checkpoints.glob("step-*") if path.name[5:].isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name[5:]))


def save_checkpoint(folder: RunFolder, learner: Learner, progress: Progress, keep: int) -> None:
    target = folder.checkpoints / f"step-{progress.step:06d}"
    if not target.exists():
        try:
            folder.flush_logs()
            with replacing(target) as draft:
                draft.mkdir(parents=True)
                for index, shard in enumerate(_shards(_tensors(learner))):
                    save_file(shard, draft / f"tensors-{index:05d}.safetensors")
                state = asdict(progress) | {"updates": learner.optimizer.num_updates}
                write_versioned(draft / "state.json", state)
        except (OSError, SafetensorError) as error:
            raise OSError(
                f"could not save {target}: {error}. Earlier checkpoints are whole: make room and "
                "run the same command again."
            ) from error
    for old in find_checkpoints(folder)[:-keep]:
        discard(old)


@torch.no_grad()
def load_checkpoint(path: Path, learner: Learner) -> Progress:
    """The caller syncs the model afterwards."""
    state = read_versioned(path / "state.json")
    try:
        progress = Progress(int(state["step"]), int(state["position"]))
        learner.optimizer.num_updates = int(state["updates"])
        missing = _tensors(learner)
        for file in sorted(path.glob("tensors-*.safetensors")):
            with safe_open(file, "pt") as shard:
                for name in shard.keys():  # noqa: SIM118 (it is not a dict)
                    saved = shard.get_tensor(name)
                    if name not in missing or missing[name].shape != saved.shape:
                        raise ValueError(f"its {name} does not fit this model")
                    missing.pop(name).copy_(saved)
        if missing:
            raise ValueError(f"it lacks {next(iter(missing))}")
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot resume from {path}: {error}. Delete it to go on from the one before."
        ) from error
    return progress


def _tensors(learner: Learner) -> dict[str, Tensor]:
    tensors = {}
    for name, parameter in learner.model.named_parameters():
        tensors[f"weight/{name}"] = parameter.detach()
        if learner.optimizer.num_updates:
            for kind, moment in learner.optimizer.moments(parameter).items():
                tensors[f"{kind}/{name}"] = moment
    return tensors


def _shards(tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        shard[name] = tensor.contiguous().cpu()
        if sum(held.nbytes for held in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard
