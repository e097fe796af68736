"""The sync of a sharded model: each rank quantises its own rows, and all gather the codes."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minite._native import ops
from minite.distributed.ranks import Ranks
from minite.distributed.shards import Shard, Stack, even_borders, gather_rows, local, realign
from minite.quant.tensors import Quantized

_TILE_ROWS = 16


def pack_block(store: Any, block: int, masters: Mapping[str, Tensor], ranks: Ranks) -> None:
    """Gives every rank's store the bytes that one process would pack from the whole masters."""
    plain: dict[str, Shard] = {}
    weights: dict[str, _Weight] = {}
    for names, policy in store.slots(block):
        parts = [
            Shard(local(masters[name]).bfloat16(), even_borders(masters[name].shape[0], ranks.size))
            for name in names
        ]
        if policy.get("weights") == "nvfp4":
            weights[names[0]] = _Weight(parts, policy, ranks)
        else:
            plain.update(zip(names, parts, strict=True))

    _agree_on_amax([weight for weight in weights.values() if weight.has_one_scale], ranks)
    own = [weight.quantize() for weight in weights.values()]
    wholes = iter(gather_rows([shard for shards in own for shard in shards], ranks, "sync_packed"))
    ready = {
        name: weight.assemble([next(wholes) for _ in shards])
        for (name, weight), shards in zip(weights.items(), own, strict=True)
    }
    gathered = gather_rows(list(plain.values()), ranks, "sync_bf16")
    store.load(block, dict(zip(plain, gathered, strict=True)), ready)


class _Weight:
    """This rank's rows of a fused linear layer, or its experts, which are never cut."""

    def __init__(self, parts: list[Shard], policy: Mapping[str, str], ranks: Ranks) -> None:
        self._rule, self._block = policy["rule"], policy["weight_block"]
        self._by_row = policy["weight_outer"] == "row"
        is_experts = parts[0].rows.dim() == 3
        if self._block == "2d" and not is_experts:
            parts = [realign(part, _TILE_ROWS, ranks) for part in parts]
        self._stack = Stack(parts)
        self.has_one_scale = not (self._by_row or is_experts)
        rows = self._stack.shard.rows
        has_maximum = self.has_one_scale and rows.nbytes
        self.amax = _magnitude(rows, None)[None] if has_maximum else rows.new_zeros(1)
        """The one scale: over this rank's rows at first, and then over those of all."""

    def quantize(self) -> list[Shard]:
        """Its codes and block scales, and its amax unless there is only one."""
        rows, borders = self._stack.shard
        over = (-1,) if self._by_row else (-2, -1)
        amax = self.amax if self.has_one_scale else _magnitude(rows, over).float().abs()
        tensors = [*self._codes(rows, amax), *([] if self.has_one_scale else [amax])]
        return [Shard(tensor, borders) for tensor in tensors]

    def assemble(self, wholes: list[Tensor]) -> list[Tensor]:
        """From what `quantize` gave, gathered: codes, block scales and each row's multiplier."""
        codes, scales, *own_amax = map(self._stack.by_part, wholes)
        amax = (own_amax[0] if own_amax else self.amax).expand(*codes.shape[:-1], 1)
        multipliers = Quantized(codes, scales, amax.flatten(), self._rule).multiplier
        return [codes.flatten(0, -2), scales.flatten(0, -2), multipliers]

    def _codes(self, rows: Tensor, amax: Tensor) -> tuple[Tensor, Tensor]:
        leading, k = rows.shape[:-1], rows.shape[-1]
        if self._block == "1d" or not len(rows):
            each = amax.expand(*leading, 1).flatten().contiguous()
            codes, scales, _ = ops.quantize(rows.flatten(0, -2), "row", "1d", self._rule, each)
        else:
            matrices = zip(rows.view(-1, *rows.shape[-2:]), amax.view(-1, 1), strict=True)
            done = [ops.quantize(x, "tensor", "2d", self._rule, own) for x, own in matrices]
            codes, scales, _ = map(torch.cat, zip(*done, strict=True))
        return codes.view(*leading, k // 2), scales.view(*leading, k // 16)


def _magnitude(x: Tensor, over: tuple[int, ...] | None) -> Tensor:
    return torch.linalg.vector_norm(x, torch.inf, over, keepdim=over is not None)


def _agree_on_amax(weights: list[_Weight], ranks: Ranks) -> None:
    if not weights:
        return
    amax = torch.cat([weight.amax for weight in weights]).float().abs()
    # Magnitudes order as their bits do, with NaN last. A float maximum might drop it.
    dist.all_reduce(amax.view(torch.int32), dist.ReduceOp.MAX)
    ranks.traffic["sync_packed"] += amax.nbytes * ranks.size
    for weight, agreed in zip(weights, amax.split(1), strict=True):
        weight.amax = agreed.clone()
