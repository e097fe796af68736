"""`minite bench gemm`: the four matrix products of a decoder layer, with cold weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from minite._native import gemm
from minite._native.formats import quantize_weight
from minite.bench.clocks import copies_past_cache, kernel_side
from minite.bench.rows import Row, compare, relative_error
from minite.bench.workbench import Workbench
from minite.model import ModelConfig
from minite.model.store import plan
from minite.quant.recipe import Recipe
from minite.support.race import Side, race

# From an input and a weight: the bytes of the weight as stored, and a function that copies it and
# returns the product with that copy, ready to call.
Product = tuple[int, Callable[[], Callable[[], Tensor]]]
Method = Callable[[Tensor, Tensor], Product]


def layer_shapes(config: ModelConfig) -> dict[str, list[int]]:
    """[n, k] of the GEMMs of a layer without experts."""
    slots = plan(replace(config, sparse_layers=()))[1]
    parts = [list(slot.shapes.values()) for slot in slots if slot.policy]
    shapes = [[sum(n for n, _ in gemm_parts), gemm_parts[0][1]] for gemm_parts in parts]
    return dict(zip(("qkv", "out", "gate_up", "down"), shapes, strict=True))


def layer(bench: Workbench, rows: int) -> Iterator[Row]:
    shapes = layer_shapes(bench.config)
    operands = {name: (bench.randn(rows, k), bench.randn(n, k)) for name, (n, k) in shapes.items()}
    yield from _contest(bench, f"gemm {rows}", list(operands.values()))
    if bench.each_gemm:
        for name, pair in operands.items():
            yield from _contest(bench, f"gemm {rows} {name}", [pair])


def _contest(
    bench: Workbench, case: str, operands: Sequence[tuple[Tensor, Tensor]]
) -> Iterator[Row]:
    side = partial(_side, operands=operands)
    ours = {}
    for name in bench.recipes or ["nvfp4"]:
        recipe = Recipe.resolve(name)
        if bench.on_gpu or recipe.activations == "bf16":
            ours[name] = side(partial(_ours, recipe, False))
        if recipe.activations != "bf16":
            ours[f"{name}+quantising"] = side(partial(_ours, recipe, True))
    bf16 = side(partial(_torch, torch.bfloat16))
    if not bench.on_gpu:
        baselines = [{"torch-bf16": bf16}, {"torch-fp32": side(partial(_torch, torch.float32))}]
    else:
        baselines = [{"cublas-bf16": bf16}]
        if torch.cuda.get_device_capability(bench.device) >= (8, 9):
            modes = {"cublas-fp8": False, "cublas-fp8-fast": True}
            baselines.append({name: side(partial(_fp8, fast)) for name, fast in modes.items()})
    return compare(case, *race(ours, baselines, bench.repeats))


def _side(method: Method, operands: Sequence[tuple[Tensor, Tensor]]) -> Side:
    products = [method(x, weight) for x, weight in operands]
    (x, weight), multiply = operands[0], products[0][1]()
    error = relative_error(multiply()[:8], x[:8].float() @ weight.float().T)
    num_bytes = sum(size for size, _ in products)
    flops = sum(2 * len(x) * weight.numel() for x, weight in operands)

    def run(multiplies: Sequence[Callable[[], Tensor]]) -> None:
        for multiply in multiplies:
            multiply()

    def details(seconds: float) -> dict[str, float]:
        return {
            "gb_per_s": num_bytes / seconds / 1e9,
            "tflops": flops / seconds / 1e12,
            "error": error,
        }

    copies = range(copies_past_cache(num_bytes, x.device))
    calls = [partial(run, [copy() for _, copy in products]) for _ in copies]
    return kernel_side(calls, x.device, details)


def _ours(recipe: Recipe, quantising: bool, x: Tensor, weight: Tensor) -> Product:
    fields = {key: getattr(recipe, key) for key in ("weights", "activations", "rule", "backend")}
    n, k = weight.shape
    stored, multipliers = weight, None
    if recipe.weights != "bf16":
        q = quantize_weight(weight, fields)
        stored = gemm.pack_weight(q.codes, q.block_scales, fields)
        multipliers = q.multipliers.expand(n).contiguous()
    is_static = recipe.activations != "bf16" and recipe.activation_outer == "static"
    prepare = partial(
        gemm.prepare, x, fields, amax=x.abs().max().float()[None] if is_static else None
    )
    ready = prepare()

    def multiply(stored: Tensor) -> Tensor:
        operand = prepare() if quantising else ready
        return gemm.gemm(operand, stored, fields, multipliers=multipliers, k=k)

    def as_layer() -> Callable[[], Tensor]:
        policy = fields | {"activation_outer": recipe.activation_outer}
        layer = gemm.PackedLinear("gemm", policy, [n, k], x.device)
        layer.pack(weight)
        return partial(layer.forward, (x, None, None, None))

    # On the CPU no graph hides the operators' checks, which take as long as one row's product. A
    # layer makes them once, and always quantises. It alone has the vendor's GEMM, and the pass that
    # finds one amax for all rows.
    by_batch = quantising and recipe.activation_outer == "tensor"
    if (x.is_cpu or by_batch or recipe.backend == "vendor") and not is_static:
        return stored.nbytes, as_layer
    return _product(stored, multiply)


def _product(stored: Tensor, multiply: Callable[[Tensor], Tensor]) -> Product:
    return stored.nbytes, lambda: partial(multiply, stored.clone())


def _torch(dtype: torch.dtype, x: Tensor, weight: Tensor) -> Product:
    return _product(weight.to(dtype), partial(torch.nn.functional.linear, x.to(dtype)))


def _fp8(fast_accumulation: bool, x: Tensor, weight: Tensor) -> Product:
    rows, one = x.to(torch.float8_e4m3fn), torch.ones((), device=x.device)
    multiply = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=fast_accumulation)
    return _product(weight.to(rows.dtype), lambda w: multiply(rows, w.T, one, one))
