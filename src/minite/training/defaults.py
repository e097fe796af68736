"""Settings whose defaults follow from the recipe, the data or the run that is being resumed."""

import math
from dataclasses import replace
from typing import Literal

from minite.runs.checkpoints import find_checkpoints
from minite.runs.folder import RunFolder
from minite.training.config import TrainConfig


def fill_defaults(config: TrainConfig, folder: RunFolder, num_examples: int) -> TrainConfig:
    """`config` as the run will use and record it."""
    steps = config.steps
    if config.epochs is not None:
        # Rounded first, or 0.1 epochs of 30 prompts would come to a little over 3 of them.
        steps = math.ceil(round(config.epochs * num_examples, 6) / config.rollout.prompts)
    later_updates = config.later_updates or _later_updates(config, folder)
    return replace(config, steps=steps, later_updates=later_updates)


def _later_updates(config: TrainConfig, folder: RunFolder) -> Literal["held", "ratio"]:
    if find_checkpoints(folder) and (manifest := folder.read_manifest()):
        # A run from before the setting existed followed `ratio`.
        return manifest["config"].get("later_updates") or "ratio"
    fields = config.recipes()[0].entries()
    return "held" if any(each.get("activations") == "nvfp4" for each in fields) else "ratio"
