"""What the study compares."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from minite import demo
from study import tasks

SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Arm:
    name: str
    recipe: str
    """The one that samples, and in which the arm is scored."""
    warm: bool = False
    changes: tuple[str, ...] = ()
    """Settings of `minite train`."""
    baseline: str = "bf16"
    """The arm that it is paired with."""
    rate_factor: float = 1.0
    """On the task's rates."""


@dataclass(frozen=True)
class Task:
    name: str
    splits: Callable[[Path | None], tasks.Splits]
    train: tuple[str, ...]
    warm_start: tuple[str, ...]
    rates: tuple[float, ...]
    """Each arm tries them all with the first seed, and keeps its best on the tuning problems."""
    arms: tuple[Arm, ...]


_RECIPES = (
    Arm("bf16", "bf16"),
    Arm("nvfp4-warm", "nvfp4", warm=True),
    Arm("nvfp4-warm-dequantized", "nvfp4", True, ("recipe.backward=dequantized",)),
    Arm(
        "nvfp4-warm-four-over-six",
        "nvfp4",
        True,
        ("recipe.backward=dequantized", "recipe.rule=four_over_six"),
    ),
    Arm("nvfp4-warm-lora", "nvfp4", True, ("lora.rank=16",), "nvfp4-warm", rate_factor=10),
    Arm(
        "nvfp4-warm-fp8-cache-and-backward",
        "nvfp4",
        True,
        ("recipe.kv_cache=fp8", "recipe.backward=fp8"),
        baseline="nvfp4-warm-dequantized",
    ),
    Arm("fp8", "fp8"),
    Arm("w4a8-warm", "w4a8", warm=True),
    Arm("nvfp4", "nvfp4"),
)


def _four_updates(rule: str) -> Arm:
    changes = ("updates_per_rollout=4", f"later_updates={rule}")
    return Arm(f"four-updates-{rule}", "nvfp4", True, changes, baseline="nvfp4-warm")


def _mismatched(correction: str) -> Arm:
    changes = ("recipe=bf16", "rollout.recipe=nvfp4", f"loss.correction={correction}")
    return Arm(f"mismatch-{correction}", "nvfp4", False, changes, baseline="nvfp4")


GSM8K = Task(
    name="gsm8k",
    splits=tasks.gsm8k,
    train=(
        *("model.path=HuggingFaceTB/SmolLM2-360M-Instruct", "reward=study.tasks:last_number"),
        *("steps=120", "rollout.prompts=32", "rollout.n=8", "rollout.max_new_tokens=224"),
        "rollout.temperature=0.8",
    ),
    warm_start=("warm_start.steps=400", "warm_start.prompts=64", "warm_start.lr=5e-5"),
    rates=(1e-5, 2e-5, 3e-5),
    arms=_RECIPES,
)
DEMO = Task(
    name="demo",
    splits=tasks.arithmetic,
    train=(*demo.SETTINGS, "steps=150", "rollout.prompts=16"),
    warm_start=("warm_start.steps=100",),
    rates=(2e-5, 4e-5),
    arms=(
        *_RECIPES,
        *map(_four_updates, ("held", "ratio")),
        *map(_mismatched, ("none", "tis", "triage")),
    ),
)
TASKS = {task.name: task for task in (GSM8K, DEMO)}
