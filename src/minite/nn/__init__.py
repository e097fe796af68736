"""Drop-in layers for any PyTorch model. docs/layers.md shows how to use them."""

from minite.nn.conversion import Conversion, convert
from minite.nn.grouped import Experts, GroupedLinear
from minite.nn.linear import Linear, NormLinear
from minite.quant.calibration import calibrating, input_amax, load_input_amax

__all__ = [
    "Conversion",
    "Experts",
    "GroupedLinear",
    "Linear",
    "NormLinear",
    "calibrating",
    "convert",
    "input_amax",
    "load_input_amax",
]
