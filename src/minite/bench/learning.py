"""`minite bench learner`, `step` and `triage`."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from minite.bench import outside, workloads
from minite.bench.rows import Row, compare
from minite.bench.sampling import SPARE_CACHE_TOKENS
from minite.bench.workbench import BF16_ENGINES, Workbench
from minite.bench.workloads import Workload
from minite.engine.sampler import Sampler
from minite.model import Model
from minite.objective import LossOptions
from minite.optim import ClippedAdamW, OptimOptions
from minite.quant.recipe import Recipe
from minite.rollout.batches import Rollout
from minite.support.clock import seconds_for, timed
from minite.support.race import Side, Trial, race
from minite.training.balance import count_tokens
from minite.training.learner import Learner

FP8_BACKWARD = "nvfp4,backward=fp8"
FASTEST = "nvfp4,kv_cache=fp8,backward=fp8"

_COSINE_TOKENS = 2048
# A larger step takes what cache the free memory allows, as a run does.
_MOST_FIXED_CACHE_TOKENS = 1 << 17


def update(bench: Workbench, batch: int, length: int) -> Iterator[Row]:
    """One update and the sync after it, on answers of `length` tokens to one-token prompts."""
    rows = bench.random_tokens(batch, length + 1)
    rollouts = fixed_rollouts(rows, bench)
    recipes = bench.recipes or (["nvfp4", FP8_BACKWARD] if bench.on_gpu else ["nvfp4"])
    cosines = {
        recipe: {"gradient_cosine": _gradient_cosine(bench, recipe, rows[0])}
        for recipe in recipes
        if Recipe.resolve(recipe).backward == "fp8"
    }
    optimizer = make_optimizer(bench)
    warm: set[object] = set()

    def measure(key: object, work: Callable[[], object]) -> Trial:
        if key not in warm:
            work()
            warm.add(key)
        bench.reset_peak_memory()
        seconds = seconds_for(work, bench.device)
        return Trial(seconds, {"tokens_per_s": batch * length / seconds} | bench.peak_memory())

    def trial(recipe: str) -> Trial:
        model = bench.model(recipe)
        learner = make_learner(bench, model, optimizer)
        seconds, details = measure(recipe, lambda: update_and_sync(learner, rollouts))
        return Trial(seconds, {**details, **cosines.get(recipe, {}), **_storage(model)})

    def transformers_trial(dtype: torch.dtype) -> Trial:
        model = outside.transformers_model(bench, dtype)
        ids = torch.tensor(rows, device=bench.device)
        return measure(dtype, lambda: outside.update(bench, model, ids, optimizer))

    baselines = [*BF16_ENGINES] if bench.on_gpu else []
    if batch > 1 or not bench.on_gpu:
        baselines.append("transformers")
    case = f"learner {batch}x{length}"
    return bench.contest(case, trial, recipes, baselines, transformers_trial, backward=True)


class Step:
    """Rollout, update and sync, on answers of given lengths with non-zero advantages."""

    def __init__(self, bench: Workbench, workload: Workload) -> None:
        self.bench, self.name, self.lengths = bench, workload.name, workload.lengths
        self.answers, self._warm_up_lengths = len(workload.groups[0]), workload.warm_up_lengths
        self.prompt_tokens = bench.prompts_for(workload)
        self.optimizer = make_optimizer(bench)

    def prepare(self, recipe: str) -> Callable[[bool], dict[str, float]]:
        """A function that runs the step and returns its metrics. Given True, it only warms up."""
        model = self.bench.model(recipe)
        learner = make_learner(self.bench, model, self.optimizer)
        own_tokens = sum(length + SPARE_CACHE_TOKENS for length in self.lengths)
        all_tokens = sum(map(len, self.prompt_tokens)) + own_tokens
        may_not_fit = self.bench.memory_gib or all_tokens > _MOST_FIXED_CACHE_TOKENS
        sampler = Sampler(model, cache_tokens=None if may_not_fit else all_tokens)

        def run(warm_up: bool) -> dict[str, float]:
            lengths = self._warm_up_lengths if warm_up else self.lengths
            metrics: dict[str, float] = {}
            with timed(metrics, "rollout", model.device):
                done = sampler.generate(self.prompt_tokens, self.answers, lengths, ignore_eos=True)
                sampler.release()
            rollouts = [
                Rollout(
                    self.prompt_tokens[i // self.answers], one.tokens, one.log_probs, (-1.0) ** i
                )
                for i, one in enumerate(done[: self.answers] if warm_up else done)
            ]
            return metrics | update_and_sync(learner, rollouts)

        return run

    def trial(self, recipe: str) -> Trial:
        bench = self.bench
        bench.tidy()  # On an 80 GB card a step has no room for what the last one left.
        run = self.prepare(recipe)
        run(True)
        bench.reset_peak_memory()
        metrics: dict[str, float] = {}
        seconds = seconds_for(lambda: metrics.update(run(False)), bench.device)
        keys = ("time_rollout", "time_update", "time_sync", "gap_max_abs")
        details = {key: metrics[key] for key in keys} | {
            "sync_share": metrics["time_sync"] / seconds
        }
        return Trial(seconds, details | bench.peak_memory())


def step(bench: Workbench, *sizes: int) -> Iterator[Row]:
    work = Step(bench, workloads.uniform(*sizes))
    recipes = [FASTEST, "nvfp4"] if bench.on_gpu else ["nvfp4"]
    return bench.contest(f"step {work.name}", work.trial, recipes)


def workload_step(bench: Workbench, name: str) -> Iterator[Row]:
    """Each recipe meets the fastest BF16 and `fp8`: as they come, and with its own cache type."""
    work = Step(bench, workloads.find(name))
    chosen = [one for one in (*BF16_ENGINES, "fp8") if one in bench.baselines]
    chosen = chosen or [*BF16_ENGINES, "fp8"]

    def rivals(text: str) -> list[tuple[str, ...]]:
        """Groups, of each of which the fastest counts. `fp8` gets an FP8 backward pass too."""
        recipe = Recipe.resolve(text)
        cache = f",kv_cache={recipe.kv_cache}" * (recipe.kv_cache != "bf16")
        backward = ",backward=fp8" * (recipe.backward == "fp8")
        groups = [tuple(one + end for one in chosen if one != "fp8") for end in ("", cache)]
        groups += [(f"fp8{end}{backward}",) for end in ("", cache) if "fp8" in chosen]
        return list(dict.fromkeys(filter(None, groups)))

    def side(label: str) -> Side:
        base, comma, fields = label.partition(",")
        return partial(work.trial, BF16_ENGINES.get(base, base) + comma + fields)

    ours = {recipe: partial(work.trial, recipe) for recipe in bench.recipes or [FASTEST, "nvfp4"]}
    groups = list(dict.fromkeys(group for recipe in ours for group in rivals(recipe)))
    sides = [{label: side(label) for label in group} for group in groups]
    timings, fastest = race(ours, sides, bench.repeats)
    for timing in timings:
        own = [fastest[groups.index(group)] for group in rivals(timing.name)]
        yield from compare(f"step {work.name}", [timing], own)


def triage(bench: Workbench, *sizes: int) -> Iterator[Row]:
    """One update with `triage` against one with `tis`, when the sampler has a gap."""
    work = Step(bench, workloads.uniform(*sizes))
    # A sampler this much surer than a random model keeps both the gate and the repair at work.
    log_prob = 1 - math.log(bench.config.vocab_size)
    answers = bench.random_tokens(len(work.lengths), sizes[-1])
    prompts = [prompt for prompt in work.prompt_tokens for _ in range(work.answers)]
    rollouts = [
        Rollout(prompts[i], answers[i][:length], torch.full((length,), log_prob), (-1.0) ** i)
        for i, length in enumerate(work.lengths)
    ]

    def trial(model: Model, loss: LossOptions) -> Trial:
        learner = Learner(model, loss=loss, micro_batch_tokens=bench.micro_batch_tokens)
        learner.optimizer = work.optimizer
        passes: list[int] = []
        start = time.process_time()
        with model.register_forward_pre_hook(lambda _, given: passes.append(_count_rows(*given))):
            metrics = update_and_sync(learner, rollouts)
        details = {
            "cpu_seconds": time.process_time() - start,
            "forward_passes": len(passes),
            "forward_tokens": sum(passes),
            "gated_share": metrics["gated_share"],
        }
        return Trial(metrics["time_update"], details)

    for recipe in bench.recipes or ["nvfp4"]:
        run = partial(trial, bench.model(recipe))
        ours, baseline = partial(run, LossOptions("triage")), partial(run, LossOptions("tis"))
        ours()  # warms up
        timings = race({"triage": ours}, [{"tis": baseline}], bench.repeats)
        yield from compare(f"update {work.name} {recipe}", *timings)


def _count_rows(prompts: list[list[int]], responses: list[list[int]], *_: object) -> int:
    return count_tokens([Rollout(*pair, ()) for pair in zip(prompts, responses, strict=True)])


def fixed_rollouts(rows: Sequence[list[int]], bench: Workbench) -> list[Rollout]:
    uniform = torch.full((len(rows[0]) - 1,), -math.log(bench.config.vocab_size))
    return [Rollout(row[:1], row[1:], uniform, (-1.0) ** i) for i, row in enumerate(rows)]


def make_optimizer(bench: Workbench) -> ClippedAdamW:
    """One for all sides, as they share the masters."""
    return ClippedAdamW(bench.masters.parameters(), OptimOptions(offload=bench.offload))


def make_learner(bench: Workbench, model: Model, optimizer: ClippedAdamW) -> Learner:
    model.zero_grad()  # A trial that ran out of memory may have left some.
    learner = Learner(model, micro_batch_tokens=bench.micro_batch_tokens, aligned=True)
    learner.optimizer = optimizer
    return learner


def update_and_sync(learner: Learner, rollouts: Sequence[Rollout]) -> dict[str, float]:
    metrics = learner.update(rollouts)
    if not metrics["updated"]:
        raise RuntimeError(f"the optimiser step was skipped, so the timing is void: {metrics}")
    with timed(metrics, "sync", learner.device):
        learner.model.sync()
    return metrics


def _storage(model: Model) -> dict[str, float]:
    memory = model.memory()
    if not memory["packed_elements"]:
        return {}
    return {
        "packed_bits": 8 * memory["packed_bytes"] / memory["packed_elements"],
        "learner_copies_gib": memory["learner_copy_bytes"] / 2**30,
    }


def _gradient_cosine(bench: Workbench, recipe: str, tokens: list[int]) -> float:
    """Between the recipe's gradient and that of the same recipe with a BF16 backward pass."""

    def gradients(name: str) -> list[torch.Tensor]:
        model = bench.model(name)
        model.log_probs([tokens[:1]], [tokens[1 : _COSINE_TOKENS + 1]])[0].mean().backward()
        result = [p.grad for p in model.parameters() if p.grad is not None]
        model.zero_grad()
        return result

    pairs = zip(gradients(recipe), gradients(f"{recipe},backward=bf16"), strict=True)
    sums = [torch.stack([(a * b).sum(), (a * a).sum(), (b * b).sum()]) for a, b in pairs]
    dot, ours, exact = torch.stack(sums).double().sum(0).tolist()
    return dot / math.sqrt(ours * exact)
