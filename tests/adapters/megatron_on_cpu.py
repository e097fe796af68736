"""Lets megatron-core, which asks for a GPU throughout, run on the CPU.

Only the device is stood in for: its layers, collectives, optimisers and checkpoints are its own.
"""

import contextlib
import multiprocessing
import os
from unittest.mock import Mock

import torch


def install():
    """Call it before importing Megatron. It holds for the rest of the process."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles its small functions.
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import token_dispatcher

    stream, plain_type = Mock(), torch.Tensor.type
    torch.cuda.is_available = lambda: False
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.random.get_rng_state = lambda **_: torch.get_rng_state()
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.Stream = torch.cuda.current_stream = lambda *_, **__: stream
    torch.cuda.stream = CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    torch.tensor, torch.zeros, torch.ones = map(_on_cpu, (torch.tensor, torch.zeros, torch.ones))
    torch.Tensor.cuda = lambda self: self
    torch.Tensor.type = lambda self, *args: (
        plain_type(self, *args) if args else plain_type(self).replace("torch.", "torch.cuda.")
    )
    token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, **_: (
        tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
    )
    # Megatron would spawn this process, and so import everything again.
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()


def _on_cpu(make):
    return lambda *args, device=None, **kwargs: make(
        *args, device="cpu" if device == "cuda" else device, **kwargs
    )
