"""The memory of each rank and the bytes between ranks, calculated before a run starts."""

import math
import os
from dataclasses import dataclass, field, replace

from minite._native.model import Shapes, Slot
from minite.model import LoraOptions, ModelConfig, files
from minite.model.shapes import SHAPES
from minite.model.store import ample_memory, factor_shapes, num_parameters, plan, shapes_of
from minite.ptq import survey
from minite.ptq.warm_up import student_recipe
from minite.quant import moments
from minite.quant.recipe import Recipe
from minite.runs.sources import local_model
from minite.training.config import RolloutOptions, TrainConfig

GIB = 2**30
PROMPT_TOKENS = 256
"""Assumed where the data has not been read."""

_VALUE_BYTES = {"bf16": 2, "fp8": 1, "nvfp4": 9 / 16}
_MAX_LOGITS = 640_000_000  # in one chunk of the head, on a GPU
# The CUDA context, libraries' workspaces and what the allocator cannot reuse.
_RESERVE_BYTES, _RESERVE_SHARE = GIB, 0.03


@dataclass(frozen=True)
class Plan:
    """Bytes. Memory is that of one rank, and a collective counts as the whole that it assembles."""

    resident: dict[str, int]
    update: dict[str, int]
    """Beside `resident`, at the peak of the update."""
    cache: int
    """Beside `resident`, to sample all of a rank's answers at their full length at once."""
    least_cache: int
    """For one answer at a time. The sampler makes do with anything in between."""
    traffic: dict[str, int] = field(default_factory=dict)
    warm_start: int = 0
    """Its whole peak, which is over before the rest is loaded."""

    @property
    def update_peak(self) -> int:
        return sum(self.resident.values()) + sum(self.update.values())

    @property
    def needed(self) -> int:
        """The least memory that a device must have."""
        peak = max(
            self.update_peak, sum(self.resident.values()) + self.least_cache, self.warm_start
        )
        return round(peak * (1 + _RESERVE_SHARE)) + _RESERVE_BYTES


def make_plan(
    config: TrainConfig,
    model: ModelConfig,
    memory: float,
    ranks: int = 1,
    sharded: bool | None = None,
    prompt_tokens: int = PROMPT_TOKENS,
) -> Plan:
    """For `ranks` devices of `memory` bytes. By default, one runs without torchrun."""
    job = model, memory, ranks, sharded, prompt_tokens
    steps = _plan_steps(config, *job)
    if not config.warm_start.steps:
        return steps
    return replace(steps, warm_start=_warm_start_bytes(config, *job))


def _plan_steps(
    config: TrainConfig,
    model: ModelConfig,
    memory: float,
    ranks: int,
    sharded: bool | None,
    prompt_tokens: int,
) -> Plan:
    if config.lora.rank:
        full = replace(config, lora=LoraOptions())
        return _with_adapters(
            _plan_steps(full, model, memory, ranks, False, prompt_tokens), config, model, ranks
        )
    sharded = ranks > 1 if sharded is None else sharded
    recipe, sampler_recipe = config.recipes()
    recipes = [recipe] if sampler_recipe == recipe else [recipe, sampler_recipe]
    is_ample = memory >= ample_memory(model, ranks)
    plans = [plan(model, each, sharded=sharded, spare_memory=is_ample) for each in recipes]
    slots = [[slot for block in each for slot in block if not slot.borrowed] for each in plans]
    first, *layers, last = (sum(s.size for s in block if not s.borrowed) for block in plans[0])
    ends, total = first + last, first + sum(layers) + last
    stores = [_store_bytes(each) for each in slots]
    reference = _frozen_bytes(model, config.reference_recipe()) if config.kl_weight else 0
    resident = {
        "masters": 4 * total / ranks,
        "optimizer": _moment_bytes(config, shapes_of(slots[0])) / ranks,
        "packed_store": sum(map(sum, stores)) + reference,
        "backward_copies": sum(slot.copy_bytes for each in slots for slot in each),
    }
    if path := config.teacher.path:
        resident["teacher"] = _frozen_bytes(read_sizes(path), Recipe.resolve(config.teacher.recipe))

    options = config.rollout
    prompts = math.ceil(options.prompts / ranks)
    longest = prompt_tokens + options.max_new_tokens
    tokens = prompts * (prompt_tokens + options.n * options.max_new_tokens)
    step_tokens = math.ceil(tokens / config.updates_per_rollout)
    batch_tokens = max(min(config.micro_batch_tokens, step_tokens), longest)
    sums_once = memory >= ample_memory(model, 1)
    gathered = [
        size if any(slot.backward_reads_masters for slot in block) else 0
        for size, block in zip(layers, plans[0][1:-1], strict=True)
    ]
    width = 2 if config.optim.reduce == "bf16" else 4
    # Two layers' buffers for the sum, and a layer's gradient in FP32. Its weights are there in
    # BF16, decoded from the store or gathered, and then so are two buffers for gathering.
    layer_buffers = (2 * width + 4 + 2) * max(layers) + 4 * max(gathered)
    gradients = 4 * total / (1 if sums_once else ranks)
    activations, in_a_layer = _activation_bytes(model, batch_tokens, config, is_ample)
    if ranks == 1:
        # The first pass makes the gradients as it frees its activations. It is filled to within a
        # group, so a small update has little left for a second one.
        left = step_tokens - batch_tokens + tokens // prompts if step_tokens > batch_tokens else 0
        later, _ = _activation_bytes(model, min(left, batch_tokens), config, is_ample)
        gradients = max(gradients + max(later, in_a_layer) - activations, 4 * ends)
    update = {
        "gradients": gradients,
        "activations": activations,
        # The gradients of the embeddings and the head stay whole until a pass ends.
        "fsdp_buffers": 4 * ends + layer_buffers if sharded else 0,
    }
    passes = config.updates_per_rollout * _passes_of_an_update(config, ranks, prompt_tokens)
    syncs = stores + stores[:1] * (config.updates_per_rollout - 1)
    traffic = {
        "sync_packed": sum(packed for packed, _ in syncs),
        "sync_bf16": sum(plain for _, plain in syncs),
        "fsdp_gather": passes * 2 * sum(gathered),
        "fsdp_reduce": (config.updates_per_rollout if sums_once else passes) * width * total,
    }
    per_token = 2 * model.num_layers * model.num_kv_heads * model.head_dim
    per_token = round(per_token * _VALUE_BYTES[sampler_recipe.kv_cache])
    cache_tokens = min(tokens, options.max_batch * longest)
    return Plan(
        _rounded(resident),
        _rounded(update),
        per_token * (options.cache_tokens or cache_tokens),
        per_token * (options.cache_tokens or longest),
        _rounded(traffic) if ranks > 1 else {},
    )


def read_sizes(path: str) -> ModelConfig:
    """Of a model, which is not downloaded, or of a named shape."""
    if path.lower() in SHAPES and not os.path.exists(path):
        return ModelConfig.named(path)
    return files.read_config(files.find_folder(local_model(path), weights=False))


def _warm_start_bytes(
    config: TrainConfig,
    model: ModelConfig,
    memory: float,
    ranks: int,
    sharded: bool | None,
    prompt_tokens: int,
) -> int:
    """The larger of its survey of the layers and its steps. Each rank has the whole teacher."""
    options = config.warm_start
    longest = min(options.max_new_tokens, config.rollout.max_new_tokens)
    alike = TrainConfig(
        model=replace(config.model, keep_attention=False),
        data=config.data,
        recipe=student_recipe(config.recipes()[0]).to_dict(),
        micro_batch_tokens=config.micro_batch_tokens,
        # A group has at least two answers, so two halves stand for each.
        rollout=RolloutOptions(options.prompts, 2, math.ceil(longest / 2)),
        optim=replace(config.optim, reduce="fp32"),
        lora=config.lora,
    )
    steps = _plan_steps(alike, model, memory, ranks, sharded, prompt_tokens)
    # The survey has no optimiser yet. It traces what a pass keeps, and the gradients of that.
    untouched = replace(alike, model=replace(config.model, recompute=False))
    traced, _ = _activation_bytes(model, survey.BATCH_TOKENS, untouched, False, traced=True)
    surveying = steps.update_peak - steps.resident["optimizer"] - steps.update["activations"]
    surveying += round(2 * traced + options.rounding * _input_moment_bytes(model) / ranks)
    return max(steps.update_peak, surveying) + 2 * num_parameters(model)


def _input_moment_bytes(model: ModelConfig) -> int:
    """A square FP32 matrix for the inputs of each GEMM, to which rounding tables are fitted."""
    alike = 2 * model.hidden_size**2 + (model.num_heads * model.head_dim) ** 2
    inner = (model.expert_size if x.sparse else model.intermediate_size for x in model.layers)
    return 4 * sum(alike + size**2 for size in inner)


def _with_adapters(full: Plan, config: TrainConfig, model: ModelConfig, ranks: int) -> Plan:
    """From the plan for training all weights without shards. Each rank holds everything."""
    masters = 4 * sum(map(math.prod, factor_shapes(model, config.lora).values()))
    recipe, sampler_recipe = config.recipes()
    recipes = [recipe] if sampler_recipe == recipe else [recipe, sampler_recipe]
    plans = [plan(model, each, lora=config.lora) for each in recipes]
    resident = full.resident | {
        "masters": masters,
        "optimizer": _moment_bytes(config, factor_shapes(model, config.lora)),
        "backward_copies": sum(s.copy_bytes for each in plans for block in each for s in block),
    }
    return replace(
        full,
        resident={"frozen_base": 2 * num_parameters(model)} | resident,
        update=full.update | {"gradients": masters},
        traffic={"adapter_reduce": config.updates_per_rollout * masters} if ranks > 1 else {},
    )


def _passes_of_an_update(config: TrainConfig, ranks: int, prompt_tokens: int) -> int:
    """Ranks are dealt whole answers, in pieces of a quarter of a pass that each have the prompt."""
    options, limit = config.rollout, config.micro_batch_tokens
    in_a_piece = min(max((limit // 4 - prompt_tokens) // options.max_new_tokens, 1), options.n)
    in_a_pass = max(limit // (options.max_new_tokens + prompt_tokens / in_a_piece), 1)
    return math.ceil(options.prompts * options.n / (config.updates_per_rollout * ranks * in_a_pass))


def _moment_bytes(config: TrainConfig, shapes: Shapes) -> int:
    in_bytes = config.optim.moments == "int8"
    sizes = (moments.num_bytes(shape, in_bytes) for shape in shapes.values())
    return 0 if config.optim.offload else sum(sizes)


def _frozen_bytes(model: ModelConfig, recipe: Recipe) -> float:
    return sum(_store_bytes([s for block in plan(model, recipe) for s in block if not s.borrowed]))


def _store_bytes(slots: list[Slot]) -> tuple[float, float]:
    """Quantised, and in BF16."""
    packed = sum(s.size * _VALUE_BYTES[s.policy["weights"]] for s in slots if s.is_quantised)
    return packed, 2 * sum(slot.size for slot in slots if not slot.is_quantised)


def _activation_bytes(
    model: ModelConfig, tokens: int, config: TrainConfig, is_ample: bool, traced: bool = False
) -> tuple[float, float]:
    """At the peak of a pass, and at the end of its backward pass, where one layer is left."""
    recompute = config.model.recompute
    hidden, queries = model.hidden_size, model.num_heads * model.head_dim
    attention = 4 * hidden + 3 * queries + 4 * model.num_kv_heads * model.head_dim
    attention += 2 * hidden * model.post_norms
    sparse_mlp = model.top_k * (3 * model.expert_size + hidden)
    widths = [
        attention + (sparse_mlp if index in model.sparse_layers else 3 * model.intermediate_size)
        for index in range(model.num_layers)
    ]
    beside_input = queries * is_ample
    if config.model.keep_attention:
        beside_input = queries + hidden * (1 + model.post_norms)
    kept = (hidden + beside_input) * model.num_layers if recompute else sum(widths)
    if not recompute and not traced and not model.gelu:  # SwiGLU's values are made again.
        kept -= model.intermediate_size * (model.num_layers - len(model.sparse_layers))
    in_a_layer = tokens * max(widths) * (1.5 if recompute else 0.5)
    # Two chunks of logits at most. A small pass is given room for its own twice over.
    in_the_head = min(2 * tokens * model.vocab_size, 2 * _MAX_LOGITS) + 6 * tokens * hidden
    return 2 * (tokens * kept + max(in_a_layer, in_the_head)), 3 * tokens * max(widths)


def _rounded(sizes: dict[str, float]) -> dict[str, int]:
    return {name: round(size) for name, size in sizes.items()}
