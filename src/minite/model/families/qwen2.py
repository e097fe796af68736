"""Qwen2 and Qwen2.5: q, k and v always have a bias."""

from typing import Any

from minite.model.keys import Keys

ARCHITECTURE = "Qwen2ForCausalLM"
DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32}


def settings(config: Keys) -> dict[str, Any]:
    return {"qkv_bias": True}
