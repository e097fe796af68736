"""What a run records about itself, and which of it may change when the run goes on."""

import json
import uuid
from dataclasses import asdict
from fnmatch import fnmatch
from typing import Any

from minite.distributed.ranks import Ranks
from minite.runs.checkpoints import find_checkpoints
from minite.runs.folder import RunFolder
from minite.support.errors import InputError
from minite.support.settings import flatten
from minite.training.config import TrainConfig

# These leave the task and the objective as they were. The data's own keys are here because its
# fingerprint covers them.
_MAY_CHANGE = (
    *("steps", "out", "device", "save_every", "keep_checkpoints", "micro_batch_tokens"),
    *("epochs", "later_updates", "reward_time_limit", "reward_workers", "reward_retries"),
    *("model.recompute", "optim.offload", "eval.*", "log.*"),
    *("rollout.cache_tokens", "rollout.max_batch"),
    *("data.path", "data.subset", "data.split", "data.prompt_key", "data.label_key"),
    "data.decimal_comma",
)
_MAPPINGS = ("data.chat_template_args.", "recipe.overrides.", "rollout.recipe.overrides.")


def check_folder(
    config: TrainConfig, folder: RunFolder, data_hash: str, ranks: Ranks
) -> tuple[dict[str, Any], list[str]]:
    """The manifest to write, and what to tell the user about the run that was there."""
    description = describe_run(config, data_hash)
    if any(other != description for other in ranks.gather(description)):
        raise InputError("the ranks differ in their settings or data: give all hosts the same")
    manifest = {"id": uuid.uuid4().hex, **description}
    before, checkpoints = folder.read_manifest(), find_checkpoints(folder)
    if before and checkpoints:
        changes = [f"changed {change}" for change in check_resumable(before, manifest)]
        return manifest | {"id": before["id"]}, [f"resuming from {checkpoints[-1]}", *changes]
    if folder.model.exists():
        raise InputError(
            f"the run in {folder.path} has ended and kept no checkpoint to go on from. "
            "Choose another out."
        )
    return manifest, [f"{folder.path} has no checkpoint: starting over"] if before else []


def describe_run(config: TrainConfig, data_hash: str) -> dict[str, Any]:
    """Recipes are written out in full, since a name or a file may come to mean something else."""
    settings = asdict(config)
    recipe, sampler_recipe = config.recipes()
    settings["recipe"], settings["rollout"]["recipe"] = recipe.to_dict(), sampler_recipe.to_dict()
    return json.loads(json.dumps({"config": settings, "data_hash": data_hash}))


def check_resumable(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Returns the harmless changes, as text, and refuses any other."""
    old, new = dict(flatten(before["config"])), dict(flatten(now["config"]))
    # A setting that the run's version of minite did not have counts as unchanged.
    keys = [key for key in old | new if key in old or key.startswith(_MAPPINGS)]
    changes = {
        key: f"{key}: {json.dumps(old.get(key))} -> {json.dumps(new.get(key))}"
        for key in keys
        if old.get(key) != new.get(key)
    }
    refused = [
        text for key, text in changes.items() if not any(fnmatch(key, p) for p in _MAY_CHANGE)
    ]
    if before["data_hash"] != now["data_hash"]:
        refused.append(f"the prompts or labels in {new['data.path']}")
    if refused:
        raise InputError(
            f"the run in {new['out']} cannot go on, because these changed:\n  "
            + "\n  ".join(refused)
            + "\nRestore them, or start a new run with another out."
        )
    return list(changes.values())
