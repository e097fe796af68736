"""Finding, saving and restoring the scales of `activation_outer=static`.

These work on a `Model` as on any module with drop-in layers.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from minite.quant.staleness import PackedModule
from minite.support.errors import InputError, suggest


class CalibratedModule(PackedModule):
    """A packed module in which some GEMMs may have a static scale for their input.

    It names those relative to itself.
    """

    def _static_scales(self) -> dict[str, float | None]:
        """The amax of each such input, or None while it has none."""
        raise NotImplementedError

    def _replace_scales(self, scales: Mapping[str, float]) -> None:
        """Inputs that are not named are left without one."""
        raise NotImplementedError

    def _start_calibrating(self) -> None:
        raise NotImplementedError

    def _stop_calibrating(self) -> dict[str, float]:
        """The largest inputs since the start."""
        raise NotImplementedError


@contextmanager
def calibrating(model: nn.Module) -> Iterator[None]:
    """Sets the static scales to the largest inputs seen inside the block.

    If the block raises, it leaves no scales.
    """
    modules = _static_modules("calibrating", model).values()
    for module in modules:
        module._start_calibrating()
    completed = False
    try:
        yield
        completed = True
    finally:
        for module in modules:
            seen = module._stop_calibrating()
            module._replace_scales(seen if completed else {})


def input_amax(model: nn.Module) -> dict[str, float]:
    """The static scales by layer name, to save beside the `state_dict`, which lacks them."""
    scales = {
        _joined(prefix, name): amax
        for prefix, module in _static_modules("input_amax", model).items()
        for name, amax in module._static_scales().items()
        if amax is not None
    }
    if not scales:
        raise InputError("input_amax: first run the model in `with minite.nn.calibrating(model):`")
    return scales


def load_input_amax(model: nn.Module, scales: Mapping[str, float]) -> None:
    """Restores what `input_amax` gave. A layer that `scales` does not name is left without one."""
    names = {
        module: {_joined(prefix, name): name for name in module._static_scales()}
        for prefix, module in _static_modules("load_input_amax", model).items()
    }
    known = [name for own in names.values() for name in own]
    if not isinstance(scales, Mapping):
        raise InputError(f"load_input_amax takes scales by name, got {type(scales).__name__}")
    for name, amax in scales.items():
        if name not in known:
            raise InputError(
                f"load_input_amax: no layer with a static scale is named '{name}'. "
                f"{suggest(str(name), known)}"
            )
        if not isinstance(amax, int | float) or not 0 < amax < math.inf:
            raise InputError(f"load_input_amax: '{name}' needs a positive number, got {amax!r}")
    for module, own in names.items():
        module._replace_scales({name: scales[full] for full, name in own.items() if full in scales})


def _static_modules(caller: str, model: nn.Module) -> dict[str, CalibratedModule]:
    static = {
        prefix: module
        for prefix, module in model.named_modules()
        if isinstance(module, CalibratedModule) and module._static_scales()
    }
    if not static:
        raise InputError(f"{caller} needs layers with activation_outer=static")
    return static


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}".strip(".")
