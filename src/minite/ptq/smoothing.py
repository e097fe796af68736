"""Moves outliers from activations into weights, as in SmoothQuant (Xiao et al., 2022).

A channel is divided where it is made and multiplied where it is used, so the model's function and
architecture stay as they are.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from minite.model import Model
from minite.model.divergence import Text

_INPUTS = ("input_layernorm", "self_attn.attention", "post_attention_layernorm", "mlp.swiglu")
# Keeps a dead channel from getting an extreme scale.
_LEAST_SHARE = 1e-2


@torch.no_grad()
def smooth(model: Model, text: Text, strength: float) -> None:
    """At `strength` 1, each GEMM's input channels get one size on `text`. At 0 its columns do."""
    sizes = _channel_sizes(model, text)
    config = model.config

    def balance(name: str, users: Sequence[Tensor]) -> Tensor:
        energy = torch.cat([w.flatten(0, -2) for w in users]).square().mean(0).sqrt()
        return _relative(sizes[name]) ** strength / _relative(energy) ** (1 - strength)

    def move(scale: Tensor, maker: torch.nn.Module, users: Sequence[Tensor]) -> None:
        for parameter in maker.parameters():
            parameter.movedim(0, -1).div_(scale)
        for weight in users:
            weight.mul_(scale)

    for index, layer in enumerate(model.model.layers):
        prefix, attention, mlp = f"model.layers.{index}.", layer.self_attn, layer.mlp
        # Query heads that share a value head must share its scales.
        by_head = (config.num_kv_heads, -1, config.head_dim)
        scale = balance(prefix + "self_attn.attention", [attention.o_proj.weight])
        shared = scale.view(by_head).log().mean(1, keepdim=True).exp()
        move(shared.flatten(), attention.v_proj, [])
        attention.o_proj.weight.unflatten(1, by_head).mul_(shared)
        users = [getattr(attention, f"{part}_proj").weight for part in "qkv"]
        move(balance(prefix + "input_layernorm", users), layer.input_layernorm, users)

        if index in config.sparse_layers:
            users = [mlp.gate.weight, mlp.experts.gate_up_proj]
        else:
            users = [mlp.down_proj.weight]
            move(balance(prefix + "mlp.swiglu", users), mlp.up_proj, users)
            users = [mlp.gate_proj.weight, mlp.up_proj.weight]
        scale = balance(prefix + "post_attention_layernorm", users)
        move(scale, layer.post_attention_layernorm, users)
    model.sync()


def _channel_sizes(model: Model, text: Text) -> dict[str, Tensor]:
    """The RMS of each GEMM input's channels. Each token counts alike, however large its values."""
    store = model.packed()
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=model.device))
    for batch in text.batches(1024):
        store.set_tracing(True)
        try:
            model.log_probs(*batch)
        finally:
            steps = store.set_tracing(False)
        for name, rows in steps:
            if name.endswith(_INPUTS):
                sums[name] = sums[name] + torch.nn.functional.normalize(rows.float()).square().sum(
                    0
                )
    return {name: total.sqrt() for name, total in sums.items()}


def _relative(sizes: Tensor) -> Tensor:
    return (sizes / sizes.mean()).nan_to_num(1.0).clamp_min(_LEAST_SHARE)
