"""GRPO for language models in NVFP4, with a sampler-learner gap of exactly zero."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from minite._moved import MOVED, forward_moved_modules
from minite.support.build import VERSION, check_torch

if TYPE_CHECKING:
    from minite import nn as nn
    from minite.checkpoint.export import export as export
    from minite.checkpoint.packed import packed_weights as packed_weights
    from minite.checkpoint.verify import verify as verify
    from minite.diagnosis.tensor_statistics import tensor_stats as tensor_stats
    from minite.engine.engine import Completion as Completion
    from minite.engine.engine import Engine as Engine
    from minite.engine.sampler import Sampler as Sampler
    from minite.model import LoraOptions as LoraOptions
    from minite.model import Model as Model
    from minite.model import ModelConfig as ModelConfig
    from minite.nn import convert as convert
    from minite.objective import LossOptions as LossOptions
    from minite.objective import gap_statistics as gap_statistics
    from minite.objective import group_advantages as group_advantages
    from minite.objective import loss_normalizers as loss_normalizers
    from minite.objective import policy_loss as policy_loss
    from minite.quant.recipe import Recipe as Recipe
    from minite.quant.staleness import sync as sync
    from minite.quant.tensors import Quantized as Quantized
    from minite.quant.tensors import quantize as quantize
    from minite.support.errors import InputError as InputError

# Public names load on first use, so that `minite --help` does not wait for torch.
_NAMES = {
    "checkpoint.export": ["export"],
    "checkpoint.packed": ["packed_weights"],
    "checkpoint.verify": ["verify"],
    "support.errors": ["InputError"],
    "model": ["LoraOptions", "Model", "ModelConfig"],
    "nn": ["convert"],
    "objective": [
        "LossOptions",
        "gap_statistics",
        "group_advantages",
        "loss_normalizers",
        "policy_loss",
    ],
    "quant.staleness": ["sync"],
    "quant.tensors": ["Quantized", "quantize"],
    "quant.recipe": ["Recipe"],
    "engine.engine": ["Completion", "Engine"],
    "engine.sampler": ["Sampler"],
    "diagnosis.tensor_statistics": ["tensor_stats"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

__version__ = VERSION
__all__ = sorted([*_HOMES, "nn"])

forward_moved_modules()

# The command meets this error again when it loads the core, and prints it without a traceback.
if os.path.basename("".join(sys.argv[:1])) not in ("minite", "-m"):
    check_torch()


def __getattr__(name: str) -> Any:
    if name == "nn" or name in MOVED:
        return import_module(f"minite.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'minite' has no attribute '{name}'")
    value = getattr(import_module(f"minite.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
