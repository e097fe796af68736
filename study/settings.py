"""What the study compares."""

from dataclasses import dataclass

from minite import demo
from minite.ptq.warm_up import WarmUp
from study import sums


@dataclass(frozen=True)
class Start:
    """The weights and the recipe that an arm starts from."""

    model: str = "dense"
    recipe: str = "nvfp4"
    smooth: bool = False
    spare: bool = False
    """Keep the most sensitive 10% of the linear layers' FLOPs in BF16."""
    distill: bool = False


@dataclass(frozen=True)
class Arm:
    name: str
    start: Start = Start()
    sampler: str | None = None
    """The sampler's recipe, if it is not the learner's."""
    correction: str = "none"


@dataclass(frozen=True)
class Setting:
    name: str
    train: tuple[str, ...]
    arms: tuple[Arm, ...]
    """The first arm of each model is the one that the others are paired with."""
    seeds: int
    rates: tuple[float, ...]
    """Each arm tries all of these on a seed and prompts of its own, and keeps its best."""
    temperature: float
    """For scoring."""
    warm_up: WarmUp
    long_steps: int = 0


def _mismatched(model: str, *corrections: str) -> list[Arm]:
    start = Start(model, "nvfp4-tensor")
    sampler = "nvfp4-tensor,kv_cache=fp8"
    return [Arm(f"nvfp4-tensor, FP8 cache, {c}", start, sampler, c) for c in corrections]


_CORRECTIONS = ("none", "tis", "triage")
_BF16 = Arm("bf16", Start(recipe="bf16"))
_ALL_LEVERS = Arm("smoothed, spared, distilled", Start(smooth=True, spare=True, distill=True))
_FIELDS = ("rule=four_over_six", "weight_outer=row", "backward=dequantized", "backward=fp8")

SUMS = Setting(
    name="sums",
    train=(
        *("reward=exact", "steps=60", "rollout.prompts=16", "rollout.n=8"),
        f"rollout.max_new_tokens={sums.ANSWER_TOKENS}",
        "micro_batch_tokens=16384",
    ),
    arms=(
        _BF16,
        Arm("nvfp4"),
        Arm("w4a16", Start(recipe="w4a16")),
        *_mismatched("dense", *_CORRECTIONS),
        *(Arm(f"nvfp4 sampler, BF16 learner, {c}", _BF16.start, "nvfp4", c) for c in _CORRECTIONS),
        _ALL_LEVERS,
        Arm("distilled", Start(distill=True)),
        Arm("MoE: bf16", Start("moe", "bf16")),
        Arm("MoE: nvfp4", Start("moe")),
        Arm("MoE: nvfp4 sampler, BF16 learner, triage", Start("moe", "bf16"), "nvfp4", "triage"),
        Arm("smoothed", Start(smooth=True)),
        Arm("spared", Start(spare=True)),
        *(Arm(field, Start(recipe=f"nvfp4,{field}")) for field in _FIELDS),
    ),
    seeds=5,
    rates=(3e-5, 1e-4, 3e-4),
    temperature=1.0,
    warm_up=WarmUp(steps=100, lr=1e-4, prompts=32, max_new_tokens=sums.ANSWER_TOKENS),
    long_steps=2000,
)
DEMO = Setting(
    name="demo",
    train=(*demo.SETTINGS, "steps=12"),
    arms=(_BF16, Arm("nvfp4"), *_mismatched("dense", "none", "triage"), _ALL_LEVERS),
    seeds=3,
    rates=(2e-5,),
    temperature=0.0,
    warm_up=WarmUp(steps=15, lr=2e-5, prompts=16, max_new_tokens=12),
)
SETTINGS = {setting.name: setting for setting in (SUMS, DEMO)}
