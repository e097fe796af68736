"""`minite bench attention`: our kernels against the fastest of torch's SDPA back ends."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from minite._native import attention
from minite.bench.clocks import copies_past_cache, kernel_side, memory_bandwidth
from minite.bench.rows import Row, compare, relative_error
from minite.bench.workbench import Workbench
from minite.quant.recipe import Recipe
from minite.support.race import Side, race

_PAGE_TOKENS = 64
_SDPA = {
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
}

Details = Callable[[float], dict[str, float]]


def forward(bench: Workbench, batch: int, length: int) -> Iterator[Row]:
    """Causal attention over whole sequences."""
    heads, kv_heads, head_dim = bench.heads
    qkv = [bench.randn(batch * length, count, head_dim) for count in (heads, kv_heads, kv_heads)]
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=bench.device) * length
    by_head = [x.unflatten(0, (batch, length)).transpose(1, 2) for x in qkv]
    attend = partial(attention.attend, *qkv, offsets=offsets, longest=length)
    error = relative_error(attend(), _sdpa(*by_head).transpose(1, 2).flatten(0, 1))

    def speed(seconds: float) -> dict[str, float]:
        return {"tflops": 2 * batch * heads * length**2 * head_dim / seconds / 1e12}

    ours = kernel_side([attend], bench.device, lambda seconds: speed(seconds) | {"error": error})
    timings = race({"minite": ours}, [_sdpa_sides(bench, [by_head], speed)], bench.repeats)
    return compare(f"attention {batch}x{length}", *timings)


def decode(bench: Workbench, batch: int, context: int) -> Iterator[Row]:
    """One new token for each sequence. Ours also applies RoPE and writes the paged cache."""
    heads, kv_heads, head_dim = bench.heads
    caches = [Recipe.resolve(name).kv_cache for name in bench.recipes] or ["bf16", "fp8", "nvfp4"]
    ours = {f"kv_cache={cache}": _decode_side(bench, batch, context, cache) for cache in caches}
    query = bench.randn(batch, heads, 1, head_dim)
    keys = bench.randn(batch, kv_heads, context, head_dim)
    copies = range(copies_past_cache(2 * keys.nbytes, bench.device))
    inputs = [(query, keys.clone(), keys.clone()) for _ in copies]
    baselines = _sdpa_sides(bench, inputs, _traffic(bench, 2 * keys.nbytes))
    return compare(f"attention {batch}x{context}+1", *race(ours, [baselines], bench.repeats))


def _decode_side(bench: Workbench, batch: int, context: int, kv_cache: str) -> Side:
    heads, kv_heads, head_dim = bench.heads
    integers = partial(torch.arange, dtype=torch.int32, device=bench.device)
    zeros = partial(torch.zeros, dtype=torch.uint8, device=bench.device)
    pages = context // _PAGE_TOKENS + 1
    form = attention.CacheForm(*bench.heads, kv_cache)
    page_bytes, scratch_bytes = attention.cache_sizes(
        form, bench.device, rows=batch, max_pages=pages
    )
    rope = bench.randn(pages * _PAGE_TOKENS, head_dim).float()
    width = (heads + 2 * kv_heads) * head_dim

    page, slots = zeros(1, page_bytes), integers(_PAGE_TOKENS)
    qkv = bench.randn(len(slots), width)
    attention.write_cache(qkv, form, positions=slots, rope=rope, cache=page, pages=0 * slots)
    step = partial(
        attention.decode,
        bench.randn(batch, width),
        form,
        positions=0 * integers(batch) + context,
        rope=rope,
        page_table=integers(batch * pages).view(batch, pages),
        scratch=zeros(scratch_bytes),
    )
    num_bytes = batch * context * page_bytes // _PAGE_TOKENS
    # At least two, as in a model: a launch may read its pages before the one ahead of it ends.
    copies = range(max(2, copies_past_cache(num_bytes, bench.device)))
    calls = [partial(step, cache=page.repeat(batch * pages, 1)) for _ in copies]
    return kernel_side(calls, bench.device, _traffic(bench, num_bytes))


def _traffic(bench: Workbench, num_bytes: int) -> Details:
    bandwidth = memory_bandwidth(bench.device)
    return lambda seconds: {
        "gb_per_s": num_bytes / seconds / 1e9,
        "bandwidth_share": num_bytes / seconds / bandwidth,
    }


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True
    )


def _sdpa_sides(
    bench: Workbench, inputs: Sequence[Sequence[Tensor]], details: Details
) -> dict[str, Side]:
    def run(backend: SDPBackend, qkv: Sequence[Tensor]) -> None:
        with sdpa_kernel(backend):
            _sdpa(*qkv)

    sides = {}
    for name, backend in _SDPA.items():
        # A back end that cannot run the shape warns and raises.
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
            calls = [partial(run, backend, qkv) for qkv in inputs]
            sides[name] = kernel_side(calls, bench.device, details)
    if not sides:
        raise RuntimeError("none of torch's fused attention kernels runs this shape")
    return sides
