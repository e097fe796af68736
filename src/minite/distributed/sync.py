"""The sync of a sharded model: each rank quantises its own rows, and all gather the codes."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from minite._native.formats import quantize_weight, shared_amax
from minite._native.model import PackedStore, StoredCodes
from minite._native.recipes import Policy
from minite.distributed.ranks import Ranks
from minite.distributed.shards import Shard, Stack, even_borders, gather_rows, local, realign
from minite.model.rounding import Tables

_TILE_ROWS = 16


def sync_block(
    store: PackedStore, block: int, masters: Mapping[str, Tensor], tables: Tables, ranks: Ranks
) -> None:
    """Gives every rank's store the bytes that one process would pack from the whole masters."""
    plain: dict[str, Shard] = {}
    weights: dict[str, _Weight] = {}
    for slot in (slot for slot in store.blocks[block] if not slot.borrowed):
        parts = {
            name: Shard(local(masters[name]).bfloat16(), even_borders(shape[0], ranks.size))
            for name, shape in slot.shapes.items()
        }
        if slot.is_quantised:
            weights[next(iter(parts))] = _Weight(list(parts.values()), slot.policy, ranks)
        else:
            plain |= parts

    _agree_on_amax([w.amax for w in weights.values() if w.amax is not None], ranks)
    own = [weight.quantize(tables.get(name)) for name, weight in weights.items()]
    wholes = iter(gather_rows([shard for shards in own for shard in shards], ranks, "sync_packed"))
    quantised = {
        name: weight.assemble([next(wholes) for _ in shards])
        for (name, weight), shards in zip(weights.items(), own, strict=True)
    }
    gathered = gather_rows(list(plain.values()), ranks, "sync_bf16")
    store.load(block, plain=dict(zip(plain, gathered, strict=True)), quantised=quantised)


class _Weight:
    """This rank's rows of a fused linear layer, or its experts, which are never cut."""

    def __init__(self, parts: list[Shard], policy: Policy, ranks: Ranks) -> None:
        if policy["weight_block"] == "2d" and parts[0].rows.dim() == 2:
            parts = [realign(part, _TILE_ROWS, ranks) for part in parts]
        self._stack, self._policy = Stack(parts), policy
        self.amax = shared_amax([self._stack.shard.rows], policy)
        """If all rows have one scale: over this rank's at first, and then over those of all."""

    def quantize(self, table: Tensor | None) -> list[Shard]:
        """Its codes and block scales, and its multipliers unless all ranks have the same one."""
        rows, borders = self._stack.shard
        codes, scales, self._multipliers, _ = quantize_weight(
            rows, self._policy, amax=self.amax, table=table
        )
        tensors = [codes, scales, *([self._multipliers] if self.amax is None else [])]
        return [Shard(tensor, borders) for tensor in tensors]

    def assemble(self, wholes: list[Tensor]) -> StoredCodes:
        """From what `quantize` gave, gathered."""
        codes, scales, *gathered = map(self._stack.by_part, wholes)
        multipliers = (gathered[0] if gathered else self._multipliers).expand(codes.shape[:-1])
        return StoredCodes(codes.flatten(0, -2), scales.flatten(0, -2), multipliers.flatten())


def _agree_on_amax(own: list[Tensor], ranks: Ranks) -> None:
    """Raises each, in place, to the largest of all ranks."""
    if not own:
        return
    amax = torch.cat(own)
    # Magnitudes order as their bits do, with NaN last. A float maximum might drop it.
    dist.all_reduce(amax.view(torch.int32), dist.ReduceOp.MAX)
    ranks.traffic["sync_packed"] += amax.nbytes * ranks.size
    for mine, agreed in zip(own, amax.split(1), strict=True):
        mine.copy_(agreed)
