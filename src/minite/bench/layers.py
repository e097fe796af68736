"""`minite bench linear`, `experts` and `moe`: single layers."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from minite._native.gemm import prepare
from minite._native.model import ScoringPass
from minite._native.routing import route
from minite.bench.clocks import copies_past_cache, kernel_side
from minite.bench.gemm import layer_shapes
from minite.bench.rows import Row, compare, relative_error
from minite.bench.workbench import BF16_ENGINES, Workbench
from minite.model import Model, ModelConfig
from minite.nn import Experts, Linear
from minite.support.clock import seconds_for
from minite.support.errors import InputError
from minite.support.race import Side, Trial, race

_SEQUENCE_TOKENS = 128
_CALLS = 10


def linear(bench: Workbench, rows: int) -> Iterator[Row]:
    """The forward pass of a decoder layer's four `nn.Linear`s, called from Python one by one."""
    shapes = layer_shapes(bench.config).values()
    inputs = [bench.randn(rows, k) for _, k in shapes]

    def side(make: Callable[..., torch.nn.Module]) -> Side:
        layers = [make(k, n, False, bench.device, torch.bfloat16) for n, k in shapes]

        def forward() -> None:
            for layer, x in zip(layers, inputs, strict=True):
                layer(x)

        return partial(_mean_seconds, forward, bench.device)

    ours = {name: side(partial(Linear, recipe=name)) for name in bench.recipes or ["nvfp4"]}
    baseline = {"torch-bf16": side(torch.nn.Linear)}
    return compare(f"linear {rows}", *race(ours, [baseline], bench.repeats))


@torch.no_grad()
def experts(bench: Workbench, tokens: int) -> Iterator[Row]:
    """A layer's two grouped GEMMs with cold weights, gathering, SwiGLU and quantising included."""
    config = _sparse_config(bench)
    count, x = config.num_experts, bench.randn(tokens, config.hidden_size)
    offsets, _, sources = route(count, config.top_k, logits=bench.randn(tokens, count))
    spans = [(e, slice(*ends)) for e, ends in enumerate(pairwise(offsets.tolist()))]
    spans = [(e, rows) for e, rows in spans if rows.stop > rows.start]
    make = partial(Experts, count, config.hidden_size, config.expert_size, bench.device, x.dtype)
    masters = make(recipe="bf16").state_dict()

    def grouped(layer: Experts) -> Tensor:
        first, second = layer.projections.values()
        return second.forward((first.forward((x, None, offsets, sources)), None, offsets, None))

    def loop(layer: Experts) -> Tensor:
        gathered = x[sources]
        gate_up = torch.cat([gathered[rows] @ layer.gate_up_proj[e].T for e, rows in spans])
        gated = prepare(gate_up, {"weights": "bf16"}, op="swiglu").data
        return torch.cat([gated[rows] @ layer.down_proj[e].T for e, rows in spans])

    def side(recipe: str, run: Callable[[Experts], Tensor]) -> Side:
        least_bytes = sum(weight.nbytes for weight in masters.values()) // 4
        layers = [make(recipe=recipe) for _ in range(copies_past_cache(least_bytes, bench.device))]
        for layer in layers:
            layer.load_state_dict(masters, assign=True)
            layer.sync()
        error = relative_error(run(layers[0]), loop(layers[0]))
        details = {"experts_touched": len(spans), "error": error}
        return kernel_side([partial(run, one) for one in layers], bench.device, lambda _: details)

    ours = {name: side(name, grouped) for name in bench.recipes or ["nvfp4"]}
    engines = {name: side(recipe, grouped) for name, recipe in BF16_ENGINES.items()}
    baselines = [engines, {"bf16-loop": side("bf16", loop)}]
    return compare(f"experts {tokens}", *race(ours, baselines, bench.repeats))


def moe(bench: Workbench, tokens: int) -> Iterator[Row]:
    """Forward and backward through one decoder layer whose attention is cut to a single head."""
    one_layer = {"num_hidden_layers": 1, "decoder_sparse_step": 1, "mlp_only_layers": []}
    one_head = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    config = _sparse_config(bench).source | one_layer | one_head | {"vocab_size": 16}
    masters = Model.from_config(config, "bf16", bench.device)
    masters.release()
    responses = [[0] * len(part) for part in torch.arange(tokens).split(_SEQUENCE_TOKENS)]
    x, grad = (bench.randn(tokens, masters.config.hidden_size) for _ in range(2))

    def trial(recipe: str) -> Trial:
        model = masters.with_recipe(recipe)
        prompts = [[0]] * len(responses)
        scoring = ScoringPass(
            model.packed(),
            prompts,
            responses,
            recompute=bench.recompute,
            keep_attention=bench.keep_attention,
        )

        def run() -> None:
            model.zero_grad()
            model.model.layers[0](scoring, x, None)[0].backward(grad)

        seconds = _mean_seconds(run, bench.device).seconds
        touched = len(scoring.choices().unique())
        sync = seconds_for(model.sync, bench.device)  # once a step, not once a micro-batch
        return Trial(seconds, {"experts_touched": touched, "untimed_sync_ms": 1e3 * sync})

    return bench.contest(f"moe {tokens}", trial, ["nvfp4", "nvfp4,backward=fp8"])


def _mean_seconds(call: Callable[[], object], device: torch.device) -> Trial:
    call()
    calls = _CALLS if device.type == "cuda" else 1
    return Trial(seconds_for(lambda: [call() for _ in range(calls)], device) / calls)


def _sparse_config(bench: Workbench) -> ModelConfig:
    if not bench.config.sparse_layers:
        raise InputError("this benchmark needs a model with experts: add --shape qwen3-30b-a3b")
    return bench.config
