"""One packed weight of a layer, with the padding that its sizes need."""

import itertools
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from minite._native.gemm import Inputs, PackedLinear, prepare
from minite.quant.recipe import check_backward
from minite.support.errors import InputError

BLOCK = 16
_KERNEL_ALIGNMENT = 64


class Split(NamedTuple):
    """How the ranks of a group share one weight. They must all pack and multiply together."""

    group: Any
    along_input: bool
    """Whether each has some of its columns and of the input's, or else some of its rows."""

    def largest(self, amax: Tensor | None) -> Tensor | None:
        if amax is not None and amax.numel():
            # Magnitudes order as their bits do, and so NaN wins on every back end.
            dist.all_reduce(amax.abs_().view(torch.int32), dist.ReduceOp.MAX, group=self.group)
        return amax


def padded_shape(shape: Sequence[int], policy: dict[str, str]) -> list[int]:
    """The weight's shape with zeros added where the kernels need whole blocks."""
    *experts, n, k = shape
    tiled = experts or policy["weight_block"] == "2d" or policy["backward"] in ("fp8", "nvfp4")
    return [*experts, n + -n % BLOCK if tiled else n, k + -k % BLOCK]


class Projection:
    """Packs and multiplies one parameter of `layer`, after the row-wise step `op`.

    Compiled graphs hold `handle` in its place, so that one graph serves all layers of a shape.
    """

    _alive: ClassVar[MutableMapping[int, "Projection"]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()
    core: PackedLinear
    """From the first `pack` on."""
    split: Split | None = None

    def __init__(self, layer: Any, name: str, policy: dict[str, str], op: str = "copy") -> None:
        self.name, self.policy, self.op = name, policy, op
        self.epsilon = 0.0
        self.input_amax: float | None = None
        self.calibrating = False
        self.observer: Callable[[Tensor], None] | None = None  # sees what is quantised
        self.version = 0
        self._form: tuple[Any, ...] = ()
        self.attach(layer)

    def attach(self, layer: Any) -> None:
        """Joins a new or copied layer. The link is weak, so a dropped layer is freed at once."""
        number = next(self._numbers)
        self._alive[number] = self
        self.layer = weakref.ref(layer)
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")

    @classmethod
    def find(cls, handle: Tensor) -> "Projection":
        return cls._alive[int(handle)]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"core": None, "_form": (), "layer": None, "handle": None}

    @torch.inference_mode(False)
    def pack(self, weight: Tensor, bias: Tensor | None = None, amax: Tensor | None = None) -> None:
        self._shape = list(weight.shape)
        self._padded = padded_shape(weight.shape, self.policy)
        form = (self._padded, bias is not None, self.op, self.epsilon, weight.device)
        if form != self._form:
            check_backward(self.name, self.policy, weight.dim() == 3, weight.device)
            self.core = PackedLinear(
                self.name,
                self.policy,
                self._padded,
                weight.device,
                has_bias=bias is not None,
                op=self.op,
                epsilon=self.epsilon,
            )
            self._form = form
        bias = None if bias is None else _widen(bias, self._padded[-2])
        weight = self._pad_weight(weight)
        if self.split and (self.split.along_input or self.policy["weight_outer"] != "row"):
            amax = self.split.largest(self.core.own_weight_amax(weight))
        self.core.pack(weight, bias=bias, amax=amax)
        if self.input_amax is not None:
            self.core.input_amax().fill_(self.input_amax)
        self.version += 1

    def forward(self, inputs: Inputs) -> Tensor:
        if self.input_amax is None and not self.calibrating and self.is_static:
            raise InputError(
                f"{self.name}: activation_outer=static needs a scale: first run the model "
                "inside `with minite.nn.calibrating(model):`, or restore saved scales with "
                "minite.nn.load_input_amax"
            )
        if self.observer:
            x, gain = inputs[:2]
            if self.op != "copy":
                x = prepare(
                    x, {"weights": "bf16"}, op=self.op, gain=gain, epsilon=self.epsilon
                ).data
            self.observer(x)
        inputs = self._pad_inputs(inputs)
        return _narrow(self.core.forward(inputs, amax=self._agreed(inputs)), self._shape[-2])

    def check_version(self, version: int) -> None:
        """Before a backward pass, with the version that its forward pass ran."""
        if version != self.version:
            raise RuntimeError(
                f"{self.name} was repacked between this forward pass and its backward pass: "
                "call backward() before an optimiser step or a sync"
            )

    def backward(
        self,
        inputs: Inputs,
        weight: Tensor,
        grad: Tensor,
        wants_input: bool,
        wants_weight: bool,
        totals: Sequence[Tensor] = (),
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of x (of its rows, with sources), the weight and the gain.

        With `totals`, one for each matrix, the weight's is added to those and not returned.
        """
        n, k = self._shape[-2:]
        padded = self._pad_inputs(inputs)
        rounds = wants_weight and self.policy["backward"] == "dequantized"
        total = totals[0] if totals and self._can_add_to(totals[0]) else None
        grad_x, grad_weight, grad_gain = self.core.backward(
            padded,
            self._pad_weight(weight),
            _widen(grad, self._padded[-2]),
            wants_input=wants_input,
            wants_weight=wants_weight,
            amax=self._agreed(padded) if rounds else None,
            total=total,
        )
        if grad_x is not None:
            grad_x = _narrow(grad_x, inputs[0].shape[1])
        if grad_weight is None or not wants_weight or total is not None:
            grad_weight = None
        elif totals:
            torch._foreach_add_(list(totals), grad_weight[..., :n, :k].reshape(-1, n, k).unbind())
            grad_weight = None
        else:
            grad_weight = grad_weight[..., :n, :k].to(weight.dtype).contiguous()
        return grad_x if wants_input else None, grad_weight, grad_gain

    def set_input_amax(self, amax: float | None) -> None:
        self.input_amax = amax
        if self._form:
            self.core.input_amax().fill_(amax or 0)

    def start_calibrating(self) -> None:
        self.set_input_amax(None)
        self.calibrating = True
        self.core.set_calibrating(True)

    def stop_calibrating(self) -> float:
        """The largest input since the start."""
        self.calibrating = False
        self.core.set_calibrating(False)
        return self.core.input_amax().item()

    @property
    def is_static(self) -> bool:
        return self.policy["activation_outer"] == "static" and self.policy["activations"] != "bf16"

    def _agreed(self, inputs: Inputs) -> Tensor | None:
        if self.split and self.split.along_input:
            return self.split.largest(self.core.own_rows_amax(inputs))
        return None

    def _can_add_to(self, total: Tensor) -> bool:
        """Whether the GEMM itself can."""
        ready = total.is_contiguous() and total.data_ptr() % _KERNEL_ALIGNMENT == 0
        return ready and total.dtype == torch.float32 and list(total.shape) == self._padded

    def _pad_inputs(self, inputs: Inputs) -> Inputs:
        # Only a plain input can be padded: the layers refuse other widths for a norm or SwiGLU.
        return (_widen(inputs[0], self._padded[-1]), *inputs[1:]) if self.op == "copy" else inputs

    def _pad_weight(self, weight: Tensor) -> Tensor:
        if self._padded == self._shape:
            return weight
        (n, k), (padded_n, padded_k) = self._shape[-2:], self._padded[-2:]
        return pad(weight, (0, padded_k - k, 0, padded_n - n))


def _widen(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else pad(x, (0, width - x.shape[-1]))


def _narrow(x: Tensor, width: int) -> Tensor:
    return (
        x if x.shape[-1] == width else x[..., :width].clone(memory_format=torch.contiguous_format)
    )
