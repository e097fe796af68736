"""Tensors that are cut by rows among the ranks, as FSDP2 cuts them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from minite.distributed.ranks import Ranks

_ALIGNMENT = 16


class Shard(NamedTuple):
    rows: Tensor
    """This rank's."""
    borders: list[int]
    """Rank r has the rows from borders[r] to borders[r + 1]."""


class Stack:
    """Each rank's rows of several parts as one shard, so that one call can work on them all."""

    def __init__(self, parts: Sequence[Shard]) -> None:
        rows = torch.cat([part.rows for part in parts]) if len(parts) > 1 else parts[0].rows
        by_rank = list(zip(*(part.borders for part in parts), strict=True))
        self.shard = Shard(rows, [sum(borders) for borders in by_rank])
        self._num_parts = len(parts)
        self._sizes = [b - a for pair in pairwise(by_rank) for a, b in zip(*pair, strict=True)]

    def by_part(self, gathered: Tensor) -> Tensor:
        """Rows that come rank after rank, put part after part."""
        if self._num_parts in (1, len(self._sizes)):
            return gathered
        pieces, step = gathered.split_with_sizes(self._sizes), self._num_parts
        return torch.cat([piece for part in range(step) for piece in pieces[part::step]])


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory. One that is not sharded is all here."""
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def even_borders(num_rows: int, num_ranks: int) -> list[int]:
    most = -(-num_rows // num_ranks)
    return [min(rank * most, num_rows) for rank in range(num_ranks + 1)]


def own_rows(num_rows: int, ranks: Ranks) -> slice:
    return slice(*even_borders(num_rows, ranks.size)[ranks.rank : ranks.rank + 2])


def realign(shard: Shard, multiple: int, ranks: Ranks) -> Shard:
    """Moves each border up to a multiple. Only the rows that change hands travel."""
    old, rank = shard.borders, ranks.rank
    new = [-(-border // multiple) * multiple for border in old]
    if new == old:
        return shard

    def moved(sender: int, receiver: int) -> int:
        overlap = min(old[sender + 1], new[receiver + 1]) - max(old[sender], new[receiver])
        return max(overlap, 0) if sender != receiver else 0

    sent = [moved(rank, other) for other in range(ranks.size)]
    received = [moved(other, rank) for other in range(ranks.size)]
    rows = shard.rows
    incoming = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(_bytes(incoming), _bytes(rows[: sum(sent)]), received, sent)
    travelling = sum(min(new[r], old[r + 1]) - old[r] for r in range(ranks.size))
    ranks.traffic["sync_packed"] += travelling * _bytes(rows).shape[1]
    return Shard(torch.cat([rows[sum(sent) :], incoming]), new)


def gather_rows(shards: Sequence[Shard], ranks: Ranks, purpose: str) -> list[Tensor]:
    """The whole of each tensor, in one collective."""
    if not shards:
        return []
    counts = [[end - start for start, end in pairwise(shard.borders)] for shard in shards]
    widths = [shard.rows.shape[1:].numel() * shard.rows.element_size() for shard in shards]
    rooms = [
        -(-max(count) * width // _ALIGNMENT) * _ALIGNMENT
        for count, width in zip(counts, widths, strict=True)
    ]
    pieces = []
    for shard, room in zip(shards, rooms, strict=True):
        if shard.rows.nbytes:
            pieces.append(shard.rows.reshape(-1).view(torch.uint8))
        if room > shard.rows.nbytes:
            pieces.append(shard.rows.new_empty(room - shard.rows.nbytes, dtype=torch.uint8))
    outgoing = torch.cat(pieces)
    gathered = outgoing.new_empty(ranks.size, sum(rooms))
    with ranks.together():
        dist.all_gather_into_tensor(gathered.view(-1), outgoing)
    ranks.traffic[purpose] += gathered.numel()

    wholes = []
    for shard, width, count, part in zip(
        shards, widths, counts, gathered.split_with_sizes(rooms, 1), strict=True
    ):
        if min(count) * width < part.shape[1]:
            part = torch.cat([part[r, : n * width] for r, n in enumerate(count)])
        wholes.append(part.view(shard.rows.dtype).reshape(sum(count), *shard.rows.shape[1:]))
    return wholes


def _bytes(rows: Tensor) -> Tensor:
    width = rows.shape[1:].numel()
    if not len(rows):
        return rows.new_empty(0, width * rows.element_size(), dtype=torch.uint8)
    return rows.reshape(len(rows), width).view(torch.uint8)
