"""Joining the process group that torchrun describes, and leaving it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from minite._native import resolve_device
from minite.distributed.hosts import check_addresses
from minite.distributed.ranks import Ranks
from minite.distributed.watchdog import SILENCE_SECONDS, STALL_SECONDS, Watchdog
from minite.model import Model
from minite.model.lora import LoraLike, resolve
from minite.support.errors import InputError

# Ranks may wait for the longest answers of another. Finding hangs is the watchdog's job.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)
_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}
# A gloo thread needs the GIL to free a collective's tensors, and aborts the process if Python has
# begun to exit by then. Nothing joins those threads while FSDP2's mesh holds the group.
_SETTLE_SECONDS = 0.25


@contextmanager
def join_ranks(device: str) -> Iterator[Ranks]:
    """The job's ranks under torchrun, and otherwise this process alone.

    An exception that leaves the block on one rank ends all the others.
    """
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield Ranks(resolve_device(device))
        return
    own = _own_device(device)
    silence = _seconds("MINITE_SILENCE_SECONDS", SILENCE_SECONDS)
    stall = _seconds("MINITE_STALL_SECONDS", STALL_SECONDS)
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun keeps its store when it restarts the ranks.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    watched = dist.PrefixStore(f"minite/{attempt}/watchdog", store.clone())
    check_addresses(dist.PrefixStore(f"minite/{attempt}/hosts", store), rank, size)
    dist.init_process_group(
        _BACKENDS[own.type],
        store=dist.PrefixStore(f"minite/{attempt}/group", store),
        rank=rank,
        world_size=size,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    ranks = Ranks(own, joined=True)
    watchdog = Watchdog(watched, rank, size, silence, stall, ranks.take_progress)
    try:
        yield ranks
        ranks.wait()
    except Exception as error:
        watchdog.close()
        lost = isinstance(error, RuntimeError) and _is_from_transport(error)
        what = "lost contact with another rank" if lost else f"raised {type(error).__name__}"
        fault = f"rank {rank} {what}: {str(error).strip().partition(os.linesep)[0]}"
        first = watchdog.report(fault)
        if lost:
            watchdog.stop(first)
        raise
    finally:
        watchdog.close()
    dist.destroy_process_group()
    time.sleep(_SETTLE_SECONDS)


def _is_from_transport(error: RuntimeError) -> bool:
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


def _own_device(device: str) -> torch.device:
    resolved = resolve_device(device)
    if resolved.type == "cpu":
        return resolved
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if ":" in device:
        raise InputError(
            f"under torchrun each rank takes its own GPU: use device=cuda, not {device}"
        )
    if index >= count:
        raise InputError(f"torch sees {count} GPUs on this host: use --nproc-per-node {count}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, str(default))
    try:
        if float(text) >= 3:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"{variable} must be a number from 3 up, got '{text}'")


def model_class(ranks: Ranks, lora: LoraLike = None) -> type[Model]:
    """With adapters there is little to shard, so each rank holds the whole model."""
    if not ranks.joined or resolve(lora):
        return Model
    from minite.distributed.model import ShardedModel  # FSDP2 is slow to import.

    return ShardedModel.on(ranks)
