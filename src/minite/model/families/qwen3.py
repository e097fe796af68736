"""Qwen3: each head of q and k is normalised."""

from typing import Any

from minite.model.families import qwen2
from minite.model.keys import Keys, flag

ARCHITECTURE = "Qwen3ForCausalLM"
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def settings(config: Keys) -> dict[str, Any]:
    biased = flag(config, "attention_bias")
    windows = qwen2.upper_windows(config)
    return {"qk_norm": True, "qkv_bias": biased, "out_bias": biased, "windows": windows}
