"""The layers' steps as torch operators with gradients, which `torch.compile` treats as opaque.

The check for stale weights is inside `project`, so it runs in compiled code too.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from minite._native import routing
from minite.nn.projection import Projection

# A replayed CUDA graph would skip the checks that run on the host.
_ON_HOST = [torch.Tag.cudagraph_unsafe]


@custom_op("minite::project", mutates_args=(), tags=_ON_HOST)
def project(
    handle: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
    offsets: Tensor | None = None,
    sources: Tensor | None = None,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """BF16 rows in and out, and the version of the packed weight that ran.

    It reads packed copies of `weight` and `bias`, which are here for their gradients.
    """
    projection = Projection.find(handle)
    layer: Any = projection.layer()
    if layer.stale:
        layer.sync()
    out = projection.forward((x, gain, offsets, sources))
    return out, torch.tensor(projection.version, device="cpu")


@project.register_fake
def _(
    handle: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
    offsets: Tensor | None = None,
    sources: Tensor | None = None,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    count = (x if sources is None else sources).shape[0]
    return x.new_empty(count, weight.shape[-2]), torch.empty_like(handle)


@custom_op(
    "minite::project_backward",
    mutates_args=(),
    tags=[*_ON_HOST, torch.Tag.nondeterministic_seeded],
)
def _project_backward(
    grad: Tensor,
    wants_input: bool,
    wants_weight: bool,
    version: Tensor,
    handle: Tensor,
    x: Tensor,
    weight: Tensor,
    gain: Tensor | None,
    offsets: Tensor | None,
    sources: Tensor | None,
    rows: Tensor | None,
) -> list[Tensor]:
    """Those wanted of the gradients of x, the gain and the weight."""
    projection = Projection.find(handle)
    projection.check_version(int(version))
    grad_x, grad_weight, grad_gain = projection.backward(
        (x, gain, offsets, sources), weight, grad, wants_input, wants_weight
    )
    if grad_x is not None and rows is not None:
        grad_x = routing.combine(grad_x, rows=rows)
    return [part for part in (grad_x, grad_gain, grad_weight) if part is not None]


@_project_backward.register_fake
def _(grad: Tensor, wants_input: bool, wants_weight: bool, *saved: Any) -> list[Tensor]:
    x, weight, gain = saved[2:5]
    parts = [x.new_empty(x.shape)] if wants_input else []
    if wants_input and gain is not None:
        parts.append(gain.new_empty(gain.shape, dtype=torch.float32))
    return [*parts, weight.new_empty(weight.shape)] if wants_weight else parts


def _save_projection(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    handle, x, weight, bias, gain, *groups = inputs
    ctx.save_for_backward(output[1], handle, x, weight, gain, *groups)
    # The graph may outlive its layer. Traced handles are fake, and hold no number.
    ctx.projection = Projection.find(handle) if type(handle) is Tensor else None
    ctx.wants = [t is not None and t.requires_grad for t in (x, weight, bias, gain)]


def _through_projection(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, gain = ctx.wants
    parts = _project_backward(grad, x or gain, weight, *ctx.saved_tensors)
    return (
        None,
        parts[0] if x else None,
        parts[-1] if weight else None,
        grad.sum(0, dtype=torch.float32) if bias else None,
        parts[1] if gain else None,
        *[None] * 3,
    )


project.register_autograd(_through_projection, setup_context=_save_projection)


@custom_op("minite::sort_rows", mutates_args=())
def sort_rows(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets, sources and rows for valid int32 choices [tokens, top_k]."""
    offsets, rows, sources = routing.route(num_experts, experts.shape[1], experts=experts)
    return offsets, sources, rows


@sort_rows.register_fake
def _(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    empty = experts.new_empty
    return empty(num_experts + 1), empty(experts.numel()), empty(experts.shape)


@custom_op("minite::weighted_sum", mutates_args=())
def weighted_sum(x: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """For each token, the sum of its experts' rows times their FP32 weights."""
    return routing.combine(x, rows=rows, weights=weights)


@weighted_sum.register_fake
def _(x: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return x.new_empty(rows.shape[0], x.shape[1])


@custom_op("minite::weighted_sum_backward", mutates_args=())
def _weighted_sum_backward(
    x: Tensor, rows: Tensor, weights: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    return routing.combine_backward(x, rows=rows, weights=weights, grad=grad)


@_weighted_sum_backward.register_fake
def _(x: Tensor, rows: Tensor, weights: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _through_sum(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
    grad_x, grad_weights = _weighted_sum_backward(*ctx.saved_tensors, grad)
    return grad_x, None, grad_weights


weighted_sum.register_autograd(
    _through_sum, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
