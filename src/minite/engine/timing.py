"""Decode steps at a given context without its prefill, for those who time them."""

from collections.abc import Callable

from minite._native.sampler import SamplerCore
from minite.engine.memory import free_memory
from minite.model import Model
from minite.support.errors import InputError


def stage_decode(
    core: SamplerCore, model: Model, batch: int, context: int, steps: int
) -> Callable[[], None]:
    """A function that runs `steps` decode steps of `batch` long sequences, once.

    Nothing is prefilled. Each sequence has `context` tokens in pages of its own, filled with
    stand-in keys and values, and has run one burst to warm up.
    """
    config, total = model.config, core.burst_steps + steps
    if context + total > config.max_positions:
        raise InputError(
            f"a context of {context} tokens and {total} decode steps do not fit the model's "
            f"{config.max_positions} positions"
        )
    core.start(
        [[i % config.vocab_size] * context for i in range(batch)],
        max_new_tokens=[total] * batch,
        request_ids=[*range(batch)],
        free_bytes=free_memory(model.device),
    )
    core.skip_prefill()
    core.advance()

    def run() -> None:
        while core.advance():
            pass
        if core.stats().steps != total:
            raise InputError(
                f"{batch} sequences of {context} tokens do not fit one batch with a cache of "
                f"{core.stats().cache_tokens} tokens"
            )

    return run
