"""Finding, saving and restoring the scales of `activation_outer=static`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from minite.nn.layer import Layer
from minite.nn.projection import Projection
from minite.support.errors import InputError, suggest


@contextmanager
def calibrating(model: nn.Module) -> Iterator[None]:
    """Sets the static scales to the largest inputs seen inside the block.

    If the block raises, it leaves no scales.
    """
    static = _static_projections("calibrating", model).values()
    for projection in static:
        projection.input_amax = None
    for layer in model.modules():
        if isinstance(layer, Layer):
            layer.sync()
    for projection in static:
        projection.core.input_amax().zero_()
        projection.set_calibrating(True)
    try:
        yield
    finally:
        for projection in static:
            projection.set_calibrating(False)
    for projection in static:
        projection.input_amax = projection.core.input_amax().item() or None


def input_amax(model: nn.Module) -> dict[str, float]:
    """The static scales by layer name, to save beside the `state_dict`, which lacks them."""
    static = _static_projections("input_amax", model)
    scales = {name: one.input_amax for name, one in static.items() if one.input_amax is not None}
    if not scales:
        raise InputError("input_amax: first run the model in `with minite.nn.calibrating(model):`")
    return scales


def load_input_amax(model: nn.Module, scales: Mapping[str, float]) -> None:
    """Restores what `input_amax` gave. A layer that `scales` does not name is left without one."""
    static = _static_projections("load_input_amax", model)
    if not isinstance(scales, Mapping):
        raise InputError(f"load_input_amax takes scales by name, got {type(scales).__name__}")
    for name, amax in scales.items():
        if name not in static:
            raise InputError(
                f"load_input_amax: no layer with a static scale is named '{name}'. "
                f"{suggest(str(name), static)}"
            )
        if not isinstance(amax, int | float) or not 0 < amax < math.inf:
            raise InputError(f"load_input_amax: '{name}' needs a positive number, got {amax!r}")
    for name, projection in static.items():
        projection.input_amax = scales.get(name)
        if projection.core is not None:
            projection.core.input_amax().fill_(scales.get(name, 0))


def _static_projections(caller: str, model: nn.Module) -> dict[str, Projection]:
    static = {
        name if part == "weight" else f"{name}.{part}".lstrip("."): projection
        for name, layer in model.named_modules()
        if isinstance(layer, Layer)
        for part, projection in layer.projections.items()
        if projection.is_static
    }
    if not static:
        raise InputError(f"{caller} needs layers with activation_outer=static")
    return static
