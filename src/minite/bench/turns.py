"""`minite bench turns`: episodes of several turns, on cached pages and without them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from minite.bench.rows import Row, compare
from minite.bench.sampling import SPARE_CACHE_TOKENS
from minite.bench.workbench import Workbench
from minite.engine.engine import Completion, Engine
from minite.engine.sampler import Sampler
from minite.support.clock import seconds_for
from minite.support.errors import InputError
from minite.support.race import Trial, race


def episodes(bench: Workbench, batch: int, turns: int, given: int, sampled: int) -> Iterator[Row]:
    """One rival computes each turn's whole prompt. The other has the same tokens in one turn."""
    length = turns * (given + sampled)
    if length > bench.config.max_positions:
        raise InputError(
            f"episodes of {length} tokens do not fit the model's {bench.config.max_positions}"
        )
    scripts = bench.random_tokens(batch, turns * given)
    sizes: dict[str, Any] = {
        "max_batch": batch,
        "cache_tokens": batch * (length + SPARE_CACHE_TOKENS),
    }

    def play(answer: Callable[[list[list[int]]], list[list[int]]]) -> None:
        chats: list[list[int]] = [[] for _ in scripts]
        for start in range(0, turns * given, given):
            chats = [c + s[start : start + given] for c, s in zip(chats, scripts, strict=True)]
            chats = [chat + tokens for chat, tokens in zip(chats, answer(chats), strict=True)]

    def on_cached_pages(recipe: str) -> Trial:
        bench.tidy()
        engine = Engine(bench.sampling_model(recipe), **sizes)

        def answer(chats: list[list[int]]) -> list[list[int]]:
            ids = [engine.add(chat, max_new_tokens=sampled, ignore_eos=True) for chat in chats]
            done: dict[int, Completion] = {}
            while engine.busy:
                done.update(engine.step())
            return [done[one].tokens for one in ids]

        # As for the rivals, a short run loads the kernels and sizes the buffers.
        for script in scripts:
            engine.add(script, max_new_tokens=turns * sampled)
        engine.step()
        engine.clear()
        seconds = seconds_for(lambda: play(answer), bench.device)
        return Trial(seconds, {"prefill_tokens": engine.stats.prefill_tokens})

    def closed(recipe: str, one_turn: bool) -> Trial:
        bench.tidy()
        sampler = Sampler(bench.sampling_model(recipe), **sizes)
        prefills = []

        def answer(chats: list[list[int]], limit: int = sampled) -> list[list[int]]:
            done = sampler.generate(chats, max_new_tokens=limit, ignore_eos=True)
            prefills.append(sampler.stats.prefill_tokens)
            return [one.tokens for one in done]

        answer(scripts, 2)
        run = partial(answer, scripts, turns * sampled) if one_turn else partial(play, answer)
        return Trial(seconds_for(run, bench.device), {"prefill_tokens": sum(prefills[1:])})

    for recipe in bench.recipes or ["nvfp4"]:
        rivals = {"recomputed": False, "one-turn": True}
        groups = [{name: partial(closed, recipe, one_turn)} for name, one_turn in rivals.items()]
        timings = race({recipe: partial(on_cached_pages, recipe)}, groups, bench.repeats)
        yield from compare(f"turns {batch}x{turns}x{given}+{sampled}", *timings)
