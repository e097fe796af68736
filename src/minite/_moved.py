"""Keeps the module paths of earlier releases importable."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# From each path that is gone to the modules that now hold its contents.
MOVED: dict[str, tuple[str, ...]] = {
    "_build": ("support.build",),
    "atomic": ("support.atomic",),
    "bench.race": ("support.race",),
    "checkpoint.sources": ("runs.sources",),
    "cli.levers": ("cli.ptq",),
    "data.json_values": ("support.json_values",),
    "data.text": ("support.text",),
    "data.yaml_tree": ("support.yaml_tree",),
    "diagnosis.histogram": ("runs.histogram",),
    "distributed.balance": ("training.balance",),
    "distributed.checkpoints": ("runs.checkpoints",),
    "distributed.folder": ("runs.shared_folder",),
    "distributed.packing": ("distributed.sync",),
    "doctor.plan": ("training.memory_plan",),
    "errors": ("support.errors",),
    "evaluation.divergence": ("model.divergence",),
    "levers": ("ptq",),
    "levers.corpus": ("ptq.corpus",),
    "levers.distillation": ("ptq.distillation",),
    "levers.sensitivity": ("ptq.sensitivity",),
    "levers.smoothing": ("ptq.smoothing",),
    "levers.warm_up": ("ptq.warm_up",),
    "model.checkpoint": ("model.reader",),
    "nn.calibration": ("quant.calibration",),
    "packing": ("quant.staleness",),
    "quantization": ("quant.tensors",),
    "recipe": ("quant.recipe",),
    "rewards.math_answers": ("rewards.maths.comparison", "rewards.maths.extraction"),
    "sampler": ("engine.sampler",),
    "tensor_statistics": ("diagnosis.tensor_statistics",),
    "training.checkpoints": ("runs.checkpoints", "training.saving"),
    "training.clock": ("support.clock",),
    "training.folder": ("runs.folder",),
    "training.optimizer": ("optim",),
    "training.schedule": ("training.gated_step", "training.passes"),
    "training.settings": ("support.settings",),
}


class _Forwarder(MetaPathFinder, Loader):
    """Serves a moved path as a module that looks each name up in its new homes."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        if package != "minite" or path not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=any(old.startswith(f"{path}.") for old in MOVED))

    def exec_module(self, module: ModuleType) -> None:
        for path in reversed(MOVED[module.__name__.removeprefix("minite.")]):
            names = vars(import_module(f"minite.{path}"))
            # A package's modules have rows of their own.
            vars(module).update(
                (name, value)
                for name, value in names.items()
                if not name.startswith("__") and not isinstance(value, ModuleType)
            )


def forward_moved_modules() -> None:
    # Ahead of the path finder, which takes a folder of stale bytecode for a namespace package.
    sys.meta_path.insert(0, _Forwarder())
