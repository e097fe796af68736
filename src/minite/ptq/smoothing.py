"""Moves outliers from activations into weights, as in SmoothQuant (Xiao et al., 2022).

A channel is divided where it is made and multiplied where it is used, so the model's function and
architecture stay as they are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from minite.distributed.ranks import Ranks
from minite.distributed.shards import local, own_rows
from minite.model import Model
from minite.model.divergence import Text
from minite.ptq.survey import gemm_inputs, of_all_ranks
from minite.quant.staleness import is_sharded, whole

# Keeps a dead channel from getting an extreme scale.
_LEAST_SHARE = 1e-2


def smooth(model: Model, text: Text, strength: float, ranks: Ranks | None = None) -> None:
    """At `strength` 1, each GEMM's input channels get one size on `text`. At 0 their gradients do.

    A block's rounding error follows its largest value, and costs what its gradients say, so the
    best is near the middle.
    """
    ranks = ranks or Ranks(model.device)
    scales = _channel_scales(model, text, strength, ranks)
    config = model.config

    def rows_of(parameter: Tensor, rows: Tensor) -> Tensor:
        return rows[own_rows(len(rows), ranks)] if is_sharded(parameter) else rows

    def move(scale: Tensor, maker: nn.Module, users: Sequence[Tensor]) -> None:
        for parameter in maker.parameters():
            local(parameter).movedim(0, -1).div_(rows_of(parameter, scale))
        for weight in users:
            local(weight).mul_(scale)

    def move_from_norm(scale: Tensor, norm: Any, users: Sequence[Tensor]) -> None:
        if not config.offset_gains:
            return move(scale, norm, users)
        weight, scale = _divide_offset_gain(whole(norm.weight), scale)
        local(norm.weight).copy_(rows_of(norm.weight, weight))
        for user in users:
            local(user).mul_(scale)

    for index, (layer, settings) in enumerate(zip(model.model.layers, config.layers, strict=True)):
        prefix, attention, mlp = f"model.layers.{index}.", layer.self_attn, layer.mlp
        # Query heads that share a value head must share its scales.
        by_head = (config.num_kv_heads, config.num_heads // config.num_kv_heads, config.head_dim)
        scale = scales[prefix + "self_attn.o_proj.weight"].view(by_head)
        shared = scale.log().mean(1, keepdim=True).exp()
        move(shared.flatten(), attention.v_proj, [])
        local(attention.o_proj.weight).unflatten(1, by_head).mul_(shared)
        users = [getattr(attention, f"{part}_proj").weight for part in "qkv"]
        move_from_norm(scales[prefix + "self_attn.q_proj.weight"], layer.input_layernorm, users)

        if settings.sparse:
            scale = scales[prefix + "mlp.experts.gate_up_proj"]
            users = [mlp.gate.weight, mlp.experts.gate_up_proj]
        else:
            move(scales[prefix + "mlp.down_proj.weight"], mlp.up_proj, [mlp.down_proj.weight])
            scale = scales[prefix + "mlp.gate_proj.weight"]
            users = [mlp.gate_proj.weight, mlp.up_proj.weight]
        move_from_norm(scale, getattr(layer, settings.mlp_norm), users)
    model.rounding = {}  # Its tables were for the old inputs.
    model.sync()


def _divide_offset_gain(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The weight whose gain, 1 + weight, is about `scale` times smaller, and the exact factor.

    Near -1, BF16 holds few digits of the gain, so the factor must follow the rounded weight.
    """
    gain = 1 + weight.bfloat16().float()
    divided = (gain / scale - 1).bfloat16().float()
    vanishes = divided == -1
    return weight.where(vanishes, divided), (gain / (1 + divided)).masked_fill(vanishes, 1)


def _channel_scales(model: Model, text: Text, strength: float, ranks: Ranks) -> dict[str, Tensor]:
    """A token's values count by the size of its gradients, and its gradients by its values."""
    sums: dict[str, Tensor] = {}
    for weight, values, gradients in gemm_inputs(model, text, ranks):
        x, g = values.square(), gradients.square()
        sums[weight] = sums.get(weight, 0) + torch.stack([g.sum(1) @ x, x.sum(1) @ g])
    own = {
        weight: _relative(x.sqrt()) ** strength / _relative(g.sqrt()) ** (1 - strength)
        for weight, (x, g) in sums.items()
    }
    return of_all_ranks(own, ranks)


def _relative(sizes: Tensor) -> Tensor:
    return (sizes / sizes.mean()).nan_to_num(1.0).clamp_min(_LEAST_SHARE)
