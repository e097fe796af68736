"""What all drop-in layers share."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from minite.nn.projection import Projection
from minite.quant.calibration import CalibratedModule
from minite.quant.staleness import fingerprint, sharded_steps
from minite.support.errors import InputError


class Layer(CalibratedModule):
    """A module whose weights are packed on first use, and again once they have changed."""

    projections: dict[str, Projection]
    """By the name of the parameter that each one packs."""
    _packed_at_step = 0

    @property
    def stale(self) -> bool:
        if self._is_held:
            return super().stale
        if getattr(self, "_is_fsdp_managed_module", False):
            # FSDP2 refills the gathered weights for each call, so only steps can be seen.
            return self._packed_from is None or self._packed_at_step != sharded_steps()
        return self._packed_from != fingerprint(self._masters())

    def _mark_fresh(self) -> None:
        super()._mark_fresh()
        self._packed_at_step = sharded_steps()

    def _static_projections(self) -> dict[str, Projection]:
        """The scale of a layer's only weight goes by the name of the layer."""
        return {
            "" if part == "weight" else part: projection
            for part, projection in self.projections.items()
            if projection.is_static
        }

    def _static_scales(self) -> dict[str, float | None]:
        return {name: one.input_amax for name, one in self._static_projections().items()}

    def _replace_scales(self, scales: Mapping[str, float]) -> None:
        for name, projection in self._static_projections().items():
            projection.set_input_amax(scales.get(name))

    def _start_calibrating(self) -> None:
        self.sync()
        for projection in self._static_projections().values():
            projection.start_calibrating()

    def _stop_calibrating(self) -> dict[str, float]:
        seen = {name: one.stop_calibrating() for name, one in self._static_projections().items()}
        return {name: amax for name, amax in seen.items() if amax}

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._packed_from = None
        if any(projection.input_amax for projection in self.projections.values()):
            warnings.warn(
                "a state_dict has no static activation scales, so the model keeps those of its "
                "earlier weights: calibrate again, or call minite.nn.load_input_amax",
                stacklevel=1,
            )
        super()._load_from_state_dict(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_packed_from": None})
        # A shallow copy would otherwise take them from the original.
        self.projections = {name: copy.copy(one) for name, one in self.projections.items()}
        for projection in self.projections.values():
            projection.attach(self)


def as_rows(x: Tensor, width: int) -> Tensor:
    """BF16 [rows, width]."""
    if x.dim() == 0 or x.shape[-1] != width or not x.is_floating_point():
        raise InputError(
            f"the input must be floats of shape [..., {width}], got {x.dtype} {list(x.shape)}"
        )
    return x.to(torch.bfloat16).reshape(-1, width)


def like_input(rows: Tensor, x: Tensor) -> Tensor:
    """`rows` in the shape and type that torch's linear layer would give for `x`."""
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    return rows.view(*x.shape[:-1], rows.shape[1]).to(dtype)
