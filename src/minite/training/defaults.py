"""Settings whose defaults follow from the recipe, the data or the run that is being resumed."""

import math
from dataclasses import replace
from typing import Literal

from minite.runs.changes import Record
from minite.training.config import TrainConfig


def fill_defaults(config: TrainConfig, before: Record | None, num_examples: int) -> TrainConfig:
    """`config` as the run will use and record it. `before` is the run that it goes on from."""
    steps = config.steps
    if config.epochs is not None:
        # Rounded first, or 0.1 epochs of 30 prompts would come to a little over 3 of them.
        steps = math.ceil(round(config.epochs * num_examples, 6) / config.rollout.prompts)
    later_updates = config.later_updates or _later_updates(config, before)
    return replace(config, steps=steps, later_updates=later_updates)


def _later_updates(config: TrainConfig, before: Record | None) -> Literal["held", "ratio"]:
    if before:
        return before["config"]["later_updates"]
    fields = config.recipes()[0].entries()
    return "held" if any(each.get("activations") == "nvfp4" for each in fields) else "ratio"
