"""Where a run starts: afresh, from its own last checkpoint, or from one of another run."""

import uuid
from dataclasses import dataclass

from minite.distributed.ranks import Ranks
from minite.runs import holds
from minite.runs.changes import Record, alters_course, check_changes, find_changes, in_words
from minite.runs.checkpoints import Saved, find_checkpoints, is_checkpoint, run_of
from minite.runs.folder import RunFolder
from minite.runs.sources import last_checkpoint
from minite.support.errors import InputError
from minite.training.config import TrainConfig
from minite.training.record import migrate


@dataclass(frozen=True)
class Origin:
    """A checkpoint to go on from, with the folder and the record of the run that saved it."""

    saved: Saved
    folder: RunFolder
    manifest: Record
    is_branch: bool


def find_origin(config: TrainConfig, folder: RunFolder) -> Origin | None:
    """Once a branch has a checkpoint of its own, the same command resumes from that."""
    manifest, own = folder.read_manifest(), find_checkpoints(folder)
    if manifest and own:
        if config.resume_from not in (None, manifest.get("branched_from")):
            raise InputError(
                f"out={folder.path} has checkpoints of its own. Drop resume_from to go on from the "
                f"last of them, or choose another out to branch from {config.resume_from}."
            )
        return _origin(Saved(own[-1]), folder, is_branch=False)
    if folder.model.exists():
        raise InputError(
            f"the run in {folder.path} has ended and kept no checkpoint to go on from. "
            "Choose another out."
        )
    if not config.resume_from:
        return None
    given = RunFolder(config.resume_from)
    if given.path.is_dir() and given.read_manifest():
        return _origin(Saved(last_checkpoint(given)), given, is_branch=True)
    if is_checkpoint(given.path) and run_of(given.path).read_manifest():
        return _origin(Saved(given.path.resolve()), run_of(given.path), is_branch=True)
    raise InputError(
        f"resume_from={config.resume_from} is not a run, or a checkpoint within one. To start from "
        "a model's weights alone, use model.path."
    )


def plan_start(
    config: TrainConfig, description: Record, origin: Origin | None, ranks: Ranks
) -> tuple[Record, list[str]]:
    """The manifest to write, and what to tell the user. Raises unless the run may start so."""
    if any(other != description for other in ranks.gather(description)):
        raise InputError("the ranks differ in their settings or data: give all hosts the same")
    manifest = {"id": uuid.uuid4().hex, **description, "changes": [], "ended": False}
    if origin is None:
        again = RunFolder(config.out).read_manifest()
        return manifest, [f"{config.out} has no checkpoint: starting over"] if again else []

    before, step = origin.manifest, origin.saved.values["step"]
    changes = find_changes(before, manifest, step)
    check_changes(changes, manifest, origin.is_branch)
    idle = [in_words(c) for c in changes if alters_course(c) and step == config.steps]
    if step > config.steps or idle:
        effect = f", so this change would do nothing: {idle[0]}" if idle else ""
        raise InputError(
            f"the run in {origin.folder.path} is at step {step}, and steps={config.steps}{effect}. "
            "Raise steps, or start a new run in another out."
        )
    origin.saved.verify(ranks)
    manifest |= {
        "id": manifest["id"] if origin.is_branch else before["id"],
        "branched_from": config.resume_from if origin.is_branch else before.get("branched_from"),
        "inputs": before["inputs"] | description["inputs"],
        "changes": [change for change in before["changes"] if change["step"] <= step] + changes,
    }
    same_recipe = before["config"]["recipe"] == manifest["config"]["recipe"]
    kept = ("warm_start", *("recipe", "kl_to_bf16") * same_recipe)
    manifest |= {key: before[key] for key in kept if key in before}
    start = f"{'branching' if origin.is_branch else 'resuming'} from {origin.saved.path}"
    return manifest, [start, *(f"changed {in_words(c)}, after step {step}" for c in changes)]


def _origin(saved: Saved, folder: RunFolder, is_branch: bool) -> Origin:
    holds.hold(saved.path)
    manifest = folder.read_manifest() or {}
    if not {"id", "config", "data_hash"} <= manifest.keys():
        raise InputError(f"the record of the run in {folder.path} is damaged")
    if not all(isinstance(saved.values.get(key), int) for key in ("step", "position", "updates")):
        raise InputError(f"the checkpoint {saved.path} is damaged: its state.json lacks a count")
    return Origin(saved, folder, migrate(manifest), is_branch)
