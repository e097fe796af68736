"""What a run records about itself, and which of it may change when the run goes on."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from minite.data.examples import DataOptions, Example, fingerprint
from minite.runs.checkpoints import hash_files
from minite.support.errors import InputError
from minite.support.settings import flatten
from minite.training.config import ModelOptions, TrainConfig

Record = dict[str, Any]
Change = dict[str, Any]
"""`key` went `from` one value `to` another, after `step`."""

# Patterns of keys. Other values for these make another experiment, and so need a branch.
_FIXED = (
    "algorithm",
    "seed",
    "model.path",
    "recipe.*",
    "rollout.recipe.*",
    "warm_start.*",
    "data.*",
)
# The hash of the data covers these.
_WHERE_THE_DATA_IS = (
    *("data.path*", "data.subset", "data.split", "data.prompt_key", "data.label_key"),
    "data.decimal_comma",
)
# These leave the task and the objective as they were.
_PRACTICAL = (
    *("steps", "epochs", "device", "save_every", "keep_checkpoints", "micro_batch_tokens"),
    *("reward_time_limit", "reward_workers", "reward_retries", "model.recompute", "optim.offload"),
    *(
        "rollout.cache_tokens",
        "rollout.max_batch",
        "eval.*",
        "log.*",
        "warm_start.save_every",
        *_WHERE_THE_DATA_IS,
    ),
)
_UNRECORDED = ("out", "resume_from", "accept_edits")

# Inputs are known by their hashes, under keys that read as their names.
_INPUT = "the "
_DATA = "the prompts or labels"
_COLUMN = "the data's column"
_WEIGHTS = "the weights in data.path"
_REWARD = "the reward's file"
_REFERENCE = "the reference weights at model.path"


def describe_run(
    config: TrainConfig,
    examples: Sequence[Example],
    reward_files: Mapping[str, str],
    reference: Path | None,
) -> Record:
    """The settings, and a hash of each input that could change while they stay the same."""
    inputs = {f"{_REWARD} {name}": digest for name, digest in reward_files.items()}
    inputs |= _hash_columns(examples)
    inputs[_WEIGHTS] = _hash(
        [source.weight for source, _ in config.data.sources() if source.weight]
    )
    if reference:
        names = sorted(f.name for f in reference.glob("*.safetensors") if not f.match("tensors-*"))
        inputs[_REFERENCE] = _hash(list(hash_files(reference, names).values()))
    return {"config": _settings(config), "data_hash": fingerprint(examples), "inputs": inputs}


def migrate(manifest: Record) -> Record:
    """A record of an earlier minite, with the defaults of the settings that have come since."""
    blank = TrainConfig(model=ModelOptions(path="-"), data=DataOptions(path="-"))
    config = _overlay(_settings(blank) | {"later_updates": "ratio"}, manifest["config"])
    return {"inputs": {}, "changes": [], **manifest, "config": config}


def find_changes(before: Record, now: Record, step: int) -> list[Change]:
    """From the run as it was at `step`."""
    old, new = _flat(before), _flat(now)
    old |= {c["key"]: c["from"] for c in reversed(before["changes"]) if c["step"] > step}
    return [
        {"step": step, "key": key, "from": old.get(key), "to": new.get(key)}
        for key in old | new
        if old.get(key) != new.get(key) and key not in _UNRECORDED
        if not key.startswith(_INPUT) or (key in old and key in new)
    ]


def check_changes(changes: Sequence[Change], config: TrainConfig, is_branch: bool) -> None:
    """Raises for a setting that needs a branch, and for an edit that no setting asked for."""
    fixed = [c for c in changes if _matches(c, _FIXED) and alters_course(c)]
    if fixed and not is_branch:
        raise InputError(
            f"the run in {config.out} cannot go on, because these changed:{_listed(fixed)}\n"
            f"Restore them, or branch off with resume_from={config.out} and another out."
        )
    asked = [f"{_REWARD}*"] if any(map(_replaces_the_reward, changes)) else []
    if is_branch and any(_matches(change, ["data.*"]) for change in changes):
        asked += [_DATA, _WEIGHTS, f"{_COLUMN}*"]
    if any(change["key"] == "model.path" for change in changes):
        asked += [_REFERENCE]
    edits = [c for c in changes if c["key"].startswith(_INPUT) and not _matches(c, asked)]
    if edits and not config.accept_edits:
        raise InputError(
            f"these have changed since the checkpoint was saved:{_listed(edits)}\n"
            "Restore them, or add accept_edits=true to train on with them as they are now."
        )


def alters_course(change: Change) -> bool:
    return not _matches(change, _PRACTICAL)


def in_words(change: Change) -> str:
    if change["key"].startswith(_INPUT):
        return change["key"]
    return f"{change['key']}: {json.dumps(change['from'])} -> {json.dumps(change['to'])}"


def _settings(config: TrainConfig) -> dict[str, Any]:
    """Recipes are written out in full, since a name or a file may come to mean something else."""
    settings = asdict(config)
    settings["recipe"], settings["rollout"]["recipe"] = (r.to_dict() for r in config.recipes())
    return json.loads(json.dumps(settings))


def _hash_columns(examples: Sequence[Example]) -> dict[str, str]:
    """Examples have their columns only if the reward reads some."""
    columns: dict[str, Any] = defaultdict(hashlib.sha256)
    for row, example in enumerate(examples):
        for name, value in (example.record or {}).items():
            columns[name].update(json.dumps([row, value], default=str).encode())
    hashes = {f"{_COLUMN} '{name}'": digest.hexdigest() for name, digest in columns.items()}
    return hashes and hashes | {f"{_COLUMN} names": _hash(sorted(hashes))}


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _overlay(defaults: Any, given: Any) -> Any:
    if not (isinstance(defaults, dict) and isinstance(given, dict)):
        return given
    return defaults | {key: _overlay(defaults.get(key), value) for key, value in given.items()}


def _flat(record: Record) -> dict[str, Any]:
    return {**dict(flatten(record["config"])), _DATA: record["data_hash"], **record["inputs"]}


def _replaces_the_reward(change: Change) -> bool:
    """A function that stays in the list may have been edited along with the new one."""
    old, new = (v if isinstance(v, list) else [v] for v in (change["from"], change["to"]))
    return change["key"] == "reward" and not set(old) & set(new)


def _matches(change: Change, patterns: Sequence[str]) -> bool:
    return any(fnmatch(change["key"], pattern) for pattern in patterns)


def _listed(changes: Sequence[Change]) -> str:
    return "".join(f"\n  {in_words(change)}" for change in changes)
