"""Qwen3: each head of q and k is normalised."""

from typing import Any

from minite.model.keys import Keys, flag

ARCHITECTURE = "Qwen3ForCausalLM"
DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128}


def settings(config: Keys) -> dict[str, Any]:
    biased = flag(config, "attention_bias")
    return {"qk_norm": True, "qkv_bias": biased, "out_bias": biased}
