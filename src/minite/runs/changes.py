"""How two records of a run differ, and which differences it may go on with."""

import json
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import Any

from minite.support.errors import InputError
from minite.support.settings import flatten

Record = dict[str, Any]
Change = dict[str, Any]
"""`key` went `from` one value `to` another, after `step`."""

# Patterns of keys. Other values for these make another experiment, and so need a branch.
_FIXED = (
    *("algorithm", "seed", "model.path", "recipe.*", "rollout.recipe.*"),
    *("warm_start.*", "data.*"),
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
    *("rollout.cache_tokens", "rollout.max_batch", "eval.*", "log.*", "warm_start.save_every"),
    *("rollout.tool_time_limit", "model.keep_attention"),
    *_WHERE_THE_DATA_IS,
)
_UNRECORDED = ("out", "resume_from", "accept_edits")

# Inputs are known by their hashes, under keys that read as their names.
_INPUT = "the "
_DATA = "the prompts or labels"
COLUMN = "the data's column"
WEIGHTS = "the weights in data.path"
REWARD = "the reward's file"
ENVIRONMENT = "the environment's or tool's file"
REFERENCE = "the reference weights at model.path"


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


def check_changes(changes: Sequence[Change], now: Record, is_branch: bool) -> None:
    """Raises for a setting that needs a branch, and for an edit that no setting asked for."""
    out = now["config"]["out"]
    if adapters := [change for change in changes if _matches(change, ["lora.*"])]:
        raise InputError(
            f"the checkpoint's optimiser cannot go on, because these changed:{_listed(adapters)}\n"
            "Restore them, or start a new run from its weights with model.path."
        )
    fixed = [c for c in changes if _matches(c, _FIXED) and alters_course(c)]
    if fixed and not is_branch:
        raise InputError(
            f"the run in {out} cannot go on, because these changed:{_listed(fixed)}\n"
            f"Restore them, or branch off with resume_from={out} and another out."
        )
    asked = [f"{REWARD}*"] if any(map(_replaces_the_reward, changes)) else []
    if is_branch and any(_matches(change, ["data.*"]) for change in changes):
        asked += [_DATA, WEIGHTS, f"{COLUMN}*"]
    if any(change["key"] == "model.path" for change in changes):
        asked += [REFERENCE]
    edits = [c for c in changes if c["key"].startswith(_INPUT) and not _matches(c, asked)]
    if edits and not now["config"]["accept_edits"]:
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
