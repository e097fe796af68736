"""The attention kernels one by one, for benchmarks: csrc/ops/bindings/attention.cpp.

`attend` and `decode` trust their indices, as checking them would wait for the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from minite._native import ops


class CacheForm(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    kv_cache: str


def attend(q: Tensor, k: Tensor, v: Tensor, *, offsets: Tensor, longest: int) -> Tensor:
    """Causal attention within the sequences that begin at `offsets`."""
    return ops.attend(q, k, v, offsets, offsets, longest, check_values=False)[0]


def cache_sizes(
    form: CacheForm, device: torch.device, *, rows: int, max_pages: int
) -> tuple[int, int]:
    """The bytes of one page, and of the scratch space that `decode` needs."""
    heads, kv_heads, head_dim, kv_cache = form
    return ops.cache_sizes(heads, kv_heads, head_dim, device, kv_cache, rows, max_pages)


def write_cache(
    qkv: Tensor, form: CacheForm, *, positions: Tensor, rope: Tensor, cache: Tensor, pages: Tensor
) -> None:
    """Applies RoPE, and puts each row's key and value into its page."""
    ops.rotate(qkv, positions, rope, form.heads, form.kv_heads, cache, pages, form.kv_cache)


def decode(
    qkv: Tensor,
    form: CacheForm,
    *,
    positions: Tensor,
    rope: Tensor,
    cache: Tensor,
    page_table: Tensor,
    scratch: Tensor,
) -> Tensor:
    """`write_cache` for one new token of each sequence, and then its attention."""
    paging = cache, page_table, scratch, form.kv_cache
    return ops.decode(qkv, positions, rope, form.heads, form.kv_heads, *paging, check_values=False)
