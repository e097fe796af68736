"""`minite bench sampler`: whole calls to `generate`, and decode steps alone."""

from collections.abc import Iterator
from functools import partial

import torch

from minite.bench import outside, workloads
from minite.bench.clocks import memory_bandwidth
from minite.bench.rows import Row, compare
from minite.bench.workbench import BF16_ENGINES, Workbench
from minite.engine.sampler import Completion, Sampler
from minite.model import Model
from minite.quant.recipe import Recipe
from minite.support.clock import seconds_for
from minite.support.errors import InputError
from minite.support.race import Trial, race

FP8_CACHE = "nvfp4,kv_cache=fp8"
NVFP4_CACHE = "nvfp4,kv_cache=nvfp4"

DECODE_STEPS = 32
# Covers the rounding of each sequence to whole pages, and the sampler's room for growth.
SPARE_CACHE_TOKENS = 192


def generate(bench: Workbench, batch: int, prompt: int, new_tokens: int) -> Iterator[Row]:
    prompts = bench.random_tokens(batch, prompt)

    def trial(recipe: str) -> Trial:
        bench.reset_peak_memory()
        model = bench.sampling_model(recipe)
        loading = bench.peak_memory()
        sampler = decode_sampler(model, batch, prompt + new_tokens)
        run = partial(sampler.generate, prompts, ignore_eos=True)
        run(max_new_tokens=2)
        seconds = seconds_for(lambda: run(max_new_tokens=new_tokens), bench.device)
        details = {"tokens_per_s": batch * new_tokens / seconds}
        if bench.config.sparse_layers:
            done = run(max_new_tokens=min(new_tokens, DECODE_STEPS), keep_routes=True)
            details["experts_touched"] = _experts_touched(done)
            details |= {f"loading_{name}": value for name, value in loading.items()}
        return Trial(seconds, details)

    # A quantised cache pays once the cache is a large share of the traffic.
    large_cache = batch * (prompt + new_tokens) >= 1 << 15
    return bench.contest(
        f"sampler {batch}x{prompt}+{new_tokens}",
        trial,
        [FP8_CACHE, "nvfp4"] if large_cache else ["nvfp4"],
        tuple(BF16_ENGINES) if bench.on_gpu else ["transformers"],
        partial(outside.generate, bench, prompts, new_tokens),
    )


def rollout(bench: Workbench, name: str) -> Iterator[Row]:
    """The sampling of a workload's step, for a model whose update does not fit the device."""
    work = workloads.find(name)
    prompts = bench.prompts_for(work)

    def trial(recipe: str) -> Trial:
        bench.tidy()
        sampler = Sampler(bench.sampling_model(recipe))
        run = partial(sampler.generate, prompts, len(work.groups[0]), ignore_eos=True)
        run(work.warm_up_lengths)
        seconds = seconds_for(lambda: run(work.lengths), bench.device)
        details = {"tokens_per_s": sum(work.lengths) / seconds}
        return Trial(seconds, details | {"preemptions": sampler.stats.preemptions})

    return bench.contest(f"sampler {work.name}", trial, [FP8_CACHE, "nvfp4"])


def decode(bench: Workbench, batch: int, context: int) -> Iterator[Row]:
    """Each recipe meets BF16 with a BF16 cache, and BF16 with the recipe's own cache type."""
    if bench.config.sparse_layers:
        raise InputError(
            "stand-in keys and values would send every token to the same experts: "
            f"time whole calls, as in sampler:{batch}x{context}+128"
        )
    bandwidth = memory_bandwidth(bench.device)

    def trial(recipe: str) -> Trial:
        bench.tidy()
        model = bench.model(recipe)
        sampler = decode_sampler(model, batch, context)
        seconds = seconds_for(sampler.stage_decode(batch, context, DECODE_STEPS), bench.device)
        seconds /= DECODE_STEPS
        stats = sampler.stats
        cache_bytes = batch * context * stats.cache_bytes / stats.cache_tokens
        share = (_weight_bytes_read(model) + cache_bytes) / seconds / bandwidth
        return Trial(seconds, {"tokens_per_s": batch / seconds, "bandwidth_share": share})

    recipes = bench.recipes or ["nvfp4", FP8_CACHE, NVFP4_CACHE]
    caches = {recipe: Recipe.resolve(recipe).kv_cache for recipe in recipes}
    engines = [name for name in BF16_ENGINES if name in bench.baselines] or list(BF16_ENGINES)
    baselines = {
        cache: {
            name if cache == "bf16" else f"{name},kv_cache={cache}": partial(
                trial, f"{BF16_ENGINES[name]},kv_cache={cache}"
            )
            for name in engines
        }
        for cache in ["bf16", *caches.values()]
    }
    sides = {recipe: partial(trial, recipe) for recipe in recipes}
    ours, fastest = race(sides, list(baselines.values()), bench.repeats)
    by_cache = dict(zip(baselines, fastest, strict=True))
    for timing in ours:
        rivals = [by_cache[cache] for cache in dict.fromkeys(["bf16", caches[timing.name]])]
        yield from compare(f"decode {batch}x{context}", [timing], rivals)


def _experts_touched(done: list[Completion]) -> float:
    """By one decode step in one layer, on average."""
    routes = [one.routes[-len(one.tokens) :] for one in done if one.routes is not None]
    ordered = torch.cat(routes, 2).sort().values
    return ordered.diff().ne(0).sum(2).add(1).double().mean().item()


def _weight_bytes_read(model: Model) -> int:
    memory, config = model.memory(), model.config
    looked_up = 0 if config.tied else 2 * config.vocab_size * config.hidden_size
    return memory["packed_bytes"] + memory["bf16_bytes"] - looked_up


def decode_sampler(model: Model, batch: int, context: int) -> Sampler:
    """A sampler with just enough cache to keep the whole batch running."""
    return Sampler(model, max_batch=batch, cache_tokens=batch * (context + SPARE_CACHE_TOKENS))
