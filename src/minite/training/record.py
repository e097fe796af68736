"""What a run records about itself: its settings, and hashes of its inputs."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from minite.data.examples import DataOptions, Example, fingerprint
from minite.rollout.environments import Environment
from minite.runs.changes import COLUMN, ENVIRONMENT, REFERENCE, REWARD, WEIGHTS, Record
from minite.support.hashes import hash_files
from minite.training.config import ModelOptions, TrainConfig


def describe_run(
    config: TrainConfig,
    examples: Sequence[Example],
    reward_files: Mapping[str, str],
    reference: Path | None,
    environment: Environment | None = None,
) -> Record:
    """The settings, and a hash of each input that could change while they stay the same."""
    inputs = {f"{REWARD} {name}": digest for name, digest in reward_files.items()}
    if environment:
        inputs |= {f"{ENVIRONMENT} {name}": one for name, one in environment.fingerprint.items()}
    inputs |= _hash_columns(examples)
    inputs[WEIGHTS] = _hash([source.weight for source, _ in config.data.sources() if source.weight])
    if reference:
        names = sorted(f.name for f in reference.glob("*.safetensors") if not f.match("tensors-*"))
        inputs[REFERENCE] = _hash(list(hash_files(reference, names).values()))
    return {"config": _settings(config), "data_hash": fingerprint(examples), "inputs": inputs}


def migrate(manifest: Record) -> Record:
    """A record of an earlier minite, with the defaults of the settings that have come since."""
    blank = TrainConfig(model=ModelOptions(path="-"), data=DataOptions(path="-"))
    config = _overlay(_settings(blank) | {"later_updates": "ratio"}, manifest["config"])
    return {"inputs": {}, "changes": [], **manifest, "config": config}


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
    hashes = {f"{COLUMN} '{name}'": digest.hexdigest() for name, digest in columns.items()}
    return hashes and hashes | {f"{COLUMN} names": _hash(sorted(hashes))}


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _overlay(defaults: Any, given: Any) -> Any:
    if not (isinstance(defaults, dict) and isinstance(given, dict)):
        return given
    return defaults | {key: _overlay(defaults.get(key), value) for key, value in given.items()}
