"""Which settings would make a run fit its GPUs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import combinations

from minite.model import ModelConfig
from minite.training.config import TrainConfig
from minite.training.memory_plan import GIB, PROMPT_TOKENS, make_plan

Remedy = Callable[[TrainConfig], TrainConfig]

_MOST_WAYS = 4
_MOST_DOUBLINGS = 6
_LEAST_MICRO_BATCH_TOKENS = 2048


def ways_to_fit(
    config: TrainConfig,
    model: ModelConfig,
    memory: float,
    ranks: int = 1,
    sharded: bool | None = None,
    prompt_tokens: int = PROMPT_TOKENS,
) -> dict[str, int]:
    """Words to add to the command, with the bytes that each rank then needs.

    No way has a setting that it could do without. If none serves these GPUs, the ways are for the
    fewest that some do. The last may be more GPUs alone.
    """
    remedies = dict(_remedies(config, prompt_tokens))

    def needed(chosen: Iterable[str], count: int) -> int:
        changed = config
        for words in chosen:
            changed = remedies[words](changed)
        return make_plan(changed, model, memory, count, sharded or count > 1, prompt_tokens).needed

    def ways_on(count: int) -> dict[str, int]:
        # These may also cost memory. If their best use with all others fails, all fail.
        mixed = [words for words in remedies if words.startswith(("recipe.", "lora."))]
        left_out = (c for n in range(len(mixed) + 1) for c in combinations(mixed, n))
        if all(needed(remedies.keys() - {*some}, count) > memory for some in left_out):
            return {}
        found: dict[tuple[str, ...], int] = {}
        for chosen in (c for n in range(len(remedies)) for c in combinations(remedies, n + 1)):
            is_wanted = len(found) < _MOST_WAYS and not any({*one} <= {*chosen} for one in found)
            if is_wanted and (size := needed(chosen, count)) <= memory:
                found[chosen] = size
        where = f" on {count} GPUs" * (count > ranks)
        return {" ".join(chosen) + where: size for chosen, size in found.items()}

    ways: dict[str, int] = {}
    for count in (ranks << doublings for doublings in range(_MOST_DOUBLINGS + 1)):
        if (size := needed((), count)) <= memory:
            return ways | {f"{count} GPUs": size}
        ways = ways or ways_on(count)
    return ways


def describe_shortfall(needed: int, memory: float, ways: dict[str, int]) -> str:
    problem = f"each rank needs about {needed / GIB:.1f} GiB, but has {memory / GIB:.1f}."
    if not ways:
        return f"{problem} No setting for memory makes it fit: use a smaller model or larger GPUs."
    lines = (f"\n  {size / GIB:5.1f} GiB with {words}" for words, size in ways.items())
    return f"{problem} Each of these would fit:{''.join(lines)}"


def _remedies(config: TrainConfig, prompt_tokens: int) -> Iterator[tuple[str, Remedy]]:
    """Those not yet in force, the most harmless first."""

    def optim(**changes: object) -> Remedy:
        return lambda old: replace(old, optim=replace(old.optim, **changes))  # type: ignore[arg-type]

    def model(**changes: object) -> Remedy:
        return lambda old: replace(old, model=replace(old.model, **changes))  # type: ignore[arg-type]

    if not config.model.recompute:
        yield "model.recompute=true", model(recompute=True)
    if config.model.keep_attention:
        yield "model.keep_attention=false", model(keep_attention=False)
    tokens = max(prompt_tokens + config.rollout.max_new_tokens, _LEAST_MICRO_BATCH_TOKENS)
    if tokens < config.micro_batch_tokens:
        yield f"micro_batch_tokens={tokens}", lambda c: replace(c, micro_batch_tokens=tokens)
    if not config.optim.offload:
        yield "optim.offload=true", optim(offload=True)
    if config.optim.moments == "fp32":
        yield "optim.moments=int8", optim(moments="int8")
    if config.optim.reduce == "fp32":
        yield "optim.reduce=bf16", optim(reduce="bf16")
    if (recipe := config.recipes()[0]).backward != "dequantized":
        fields = recipe.replace(backward="dequantized").to_dict()
        yield "recipe.backward=dequantized", lambda c: replace(c, recipe=fields)
    if not config.lora.rank:
        yield "lora.rank=16", lambda c: replace(c, lora=replace(c.lora, rank=16))
    if config.warm_start.steps:
        yield "warm_start.steps=0", lambda c: replace(c, warm_start=replace(c.warm_start, steps=0))
