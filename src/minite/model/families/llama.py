"""Llama, and models that share its config, such as SmolLM2."""

from typing import Any

from minite.model.keys import Keys, flag

ARCHITECTURE = "LlamaForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048}


def settings(config: Keys) -> dict[str, Any]:
    biased = flag(config, "attention_bias")
    return {"qkv_bias": biased, "out_bias": biased, "mlp_bias": flag(config, "mlp_bias")}
