"""What quantising does to the weights and inputs of each layer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from minite._native.formats import shared_amax
from minite.model import Model
from minite.nn.layer import Layer
from minite.quant.staleness import whole
from minite.quant.tensors import quantize
from minite.support.errors import InputError

# For the steps of a trace that feed a linear layer: the layers that they may feed.
_FEEDS = {
    "input_layernorm": [f"self_attn.{x}_proj" for x in "qkv"],
    "self_attn.attention": ["self_attn.o_proj"],
    "mlp.swiglu": ["mlp.down_proj"],
    "mlp.experts.swiglu": ["mlp.experts.down_proj"],
}
_MLP_NORM_FEEDS = ["mlp.gate_proj", "mlp.up_proj", "mlp.experts.gate_up_proj"]
_TWO_SIXES = 0x77


class TensorStats(NamedTuple):
    error: float
    """The RMS of the rounding error over that of the values."""
    flushed: float
    """The share of values that are not zero, but round to zero."""
    saturated: float
    """The share of values beyond the largest that their block can hold."""
    amax: float


@dataclass
class _Sums:
    squared_error: float = 0
    squares: float = 0
    flushed: float = 0
    saturated: float = 0
    count: float = 0
    amax: float = 0

    def add(self, x: Tensor, rounded: Tensor, limits: Tensor) -> None:
        if not x.numel():
            return
        # The margin keeps FP32 rounding from counting a value that sits on its limit.
        beyond = (x.abs() > limits * (1 + 1e-6)) & (rounded != 0)
        parts = ((rounded - x).square(), x.square(), (rounded == 0) & (x != 0), beyond)
        for field, part in zip(fields(self), parts, strict=False):
            setattr(self, field.name, getattr(self, field.name) + part.double().sum().item())
        self.count += x.numel()
        self.amax = x.abs().max().clamp_min(self.amax).item()

    def result(self) -> TensorStats:
        error = (self.squared_error / self.squares) ** 0.5 if self.squares else 0.0
        count = self.count or 1
        return TensorStats(error, self.flushed / count, self.saturated / count, self.amax)


class _Watched:
    """One linear layer's sums."""

    def __init__(self, policy: dict[str, str], static_amax: float | None) -> None:
        self.policy, self.static_amax = policy, static_amax
        self.sums = {"weight": _Sums()}

    def add_weight(self, weight: Tensor, sharers: list[Tensor]) -> None:
        """`sharers` have one outer scale with it."""
        if self.policy["weights"] == "fp8":
            rows = _rounded(whole(weight)).flatten(0, -2)
            self.sums["weight"].add(rows, *_fp8(rows, rows.abs().amax(1, keepdim=True)))
            return
        outer, block, rule = (self.policy[k] for k in ("weight_outer", "weight_block", "rule"))
        shared = shared_amax(list(map(whole, sharers)), self.policy) if len(sharers) > 1 else None
        amax = None if shared is None else shared.item()
        for matrix in _rounded(whole(weight)).view(-1, *weight.shape[-2:]):
            self.sums["weight"].add(matrix, *_nvfp4(matrix, outer, block, rule, amax))

    def add_input(self, x: Tensor, width: int) -> None:
        kind, outer = self.policy["activations"], self.policy["activation_outer"]
        if kind == "bf16" or not x.numel():
            return
        x = _rounded(x).reshape(-1, width)
        sums = self.sums.setdefault("input", _Sums())
        if kind == "nvfp4":
            outer = "row" if outer == "row" else "tensor"
            sums.add(x, *_nvfp4(x, outer, "1d", self.policy["rule"], self.static_amax))
            return
        amax = x.abs().amax(1 if outer == "row" else (0, 1), keepdim=True)
        if self.static_amax is not None:
            amax.fill_(self.static_amax)
        sums.add(x, *_fp8(x, amax))


def tensor_stats(
    model: nn.Module, run: Callable[[], object] | None = None
) -> dict[str, dict[str, TensorStats]]:
    """For each quantised layer of a `Model` or a converted model, the figures of its "weight".

    With `run`, a function that calls the model, a layer that quantises its "input" has that too.
    """
    with torch.no_grad():
        watch = _watch_model if isinstance(model, Model) else _watch_layers
        layers = watch(model, run or (lambda: None))  # type: ignore[arg-type]
    if not layers:
        raise InputError("tensor_stats found no quantised layer: call minite.convert first")
    return {name: {k: v.result() for k, v in one.sums.items()} for name, one in layers.items()}


def _watch_model(model: Model, run: Callable[[], object]) -> dict[str, _Watched]:
    if not model.has_masters:
        raise InputError("tensor_stats needs the master weights: load the model with masters=True")
    store = model.packed()
    weights, widths = model.weights(), {}
    parameters = {name.removesuffix(".weight"): name for name in weights}
    layers = {
        name: _Watched(model.recipe.policy_for(name), model.input_amax.get(name))
        for name, policy in store.linear_layers().items()
        if policy["weights"] != "bf16"
    }
    fed = {
        f"model.layers.{index}.{step}": [
            name for part in parts if (name := f"model.layers.{index}.{part}") in layers
        ]
        for index, layer in enumerate(model.config.layers)
        for step, parts in (_FEEDS | {layer.mlp_norm: _MLP_NORM_FEEDS}).items()
    }
    for names in fed.values():
        masters = {name: weights[parameters[name]] for name in names}
        for name, master in masters.items():
            layers[name].add_weight(master, list(masters.values()))
            widths[name] = master.shape[-1]
    store.set_tracing(True)
    try:
        run()
    finally:
        trace = store.set_tracing(False)
    for step, values in trace:
        for name in fed.get(step, ()):
            layers[name].add_input(values, widths[name])
    return layers


def _watch_layers(model: nn.Module, run: Callable[[], object]) -> dict[str, _Watched]:
    layers = {}
    with ExitStack() as stack:
        for name, module, projection, weight in _quantised_weights(model):
            layers[name] = _Watched(projection.policy, projection.input_amax)
            layers[name].add_weight(weight, [one.weight for one in getattr(module, "siblings", ())])
            projection.observer = partial(layers[name].add_input, width=weight.shape[-1])
            stack.callback(setattr, projection, "observer", None)
        run()
    return layers


def _quantised_weights(model: nn.Module) -> Iterator[tuple[str, Layer, Any, Tensor]]:
    for name, module in model.named_modules():
        for part, projection in module.projections.items() if isinstance(module, Layer) else ():
            if projection.policy["weights"] != "bf16":
                full_name = name if part == "weight" else f"{name}.{part}"
                yield full_name, module, projection, getattr(module, part)


def _rounded(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def _fp8(x: Tensor, amax: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded values, and the largest that they can be."""
    unit = amax.masked_fill(amax == 0, 448) / 448
    return (x / unit).clamp(-448, 448).to(torch.float8_e4m3fn).float() * unit, amax


def _nvfp4(
    x: Tensor, outer: str, block: str, rule: str, amax: float | None
) -> tuple[Tensor, Tensor]:
    """The rounded values, and the largest that each one's block can hold."""
    rows, width = x.shape
    q = quantize(pad(x, (0, -width % 16, 0, -rows % 16)), outer, block, rule, amax)
    limits = replace(q, codes=torch.full_like(q.codes, _TWO_SIXES)).dequantize()
    return q.dequantize()[:rows, :width], limits[:rows, :width]
