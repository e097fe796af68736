"""Gemma 3's text model: local and global layers, each kind with its own RoPE, and its own norms."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from minite.model.keys import Keys, flag, size
from minite.model.rope import Rope
from minite.model.windows import FULL, SLIDING, layer_types, windows
from minite.support.errors import InputError

ARCHITECTURE = "Gemma3ForCausalLM"
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}
_GELU = "gelu_pytorch_tanh"
_NOT_COMPUTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def settings(config: Keys) -> dict[str, Any]:
    for key in filter(config.get, _NOT_COMPUTED):
        raise InputError(f"the model has {key}={config[key]!r}, which is not supported")
    if (activation := config.get("hidden_activation", _GELU)) != _GELU:
        raise InputError(f"the model's hidden_activation must be {_GELU}, got {activation!r}")

    def slides(index: int) -> bool:
        return (index + 1) % size(config, "sliding_window_pattern", 6) > 0

    ropes = {kind: _rope(config, kind) for kind in (FULL, SLIDING)}
    biased = flag(config, "attention_bias")
    return {
        "qk_norm": True,
        "qkv_bias": biased,
        "out_bias": biased,
        "rope": ropes[FULL],
        "ropes": tuple(ropes[kind] for kind in layer_types(config, slides)),
        "windows": windows(config, slides),
        "gelu": True,
        "post_norms": True,
        "offset_gains": True,
        # Rounded, as it is wherever the model runs in BF16.
        "embedding_scale": torch.tensor(
            size(config, "hidden_size") ** 0.5, dtype=torch.bfloat16, device="cpu"
        ).item(),
    }


def _rope(config: Keys, kind: str) -> Rope:
    """From `rope_parameters`, which has a mapping for each kind of layer, and the older keys."""
    by_kind = config.get("rope_parameters", {})
    scaling = config.get("rope_scaling", {}) if kind == FULL else {}
    own = (by_kind.get(kind) or {}) if isinstance(by_kind, Mapping) else None
    if (
        not isinstance(own, Mapping)
        or not isinstance(scaling, Mapping)
        or set(by_kind) - {FULL, SLIDING}
    ):
        raise InputError(
            f"the model's rope_parameters must map {FULL} and {SLIDING} to their settings, and its "
            f"rope_scaling must be a mapping, got {by_kind!r} and {config.get('rope_scaling')!r}"
        )
    theta = (
        config.get("rope_theta", 1e6) if kind == FULL else config.get("rope_local_base_freq", 1e4)
    )
    flat = {
        **config,
        "rope_theta": theta,
        "rope_scaling": None,
        "rope_parameters": {**own, **scaling},
    }
    rope = Rope.from_config(flat, size(config, "max_position_embeddings"))
    # Scores are divided by the root of this number, not of the head size. RoPE's table scales
    # both queries and keys, so it can make up the difference.
    ratio = size(config, "head_dim") / size(config, "query_pre_attn_scalar", 256)
    return replace(rope, magnitude=rope.magnitude * ratio**0.25)
