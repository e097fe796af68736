"""Mistral: Llama without biases. If it has a window, all layers slide unless it lists them."""

from typing import Any

from minite.model.keys import Keys
from minite.model.windows import windows

ARCHITECTURE = "MistralForCausalLM"
DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def settings(config: Keys) -> dict[str, Any]:
    return {"windows": windows(config, lambda _: True)}
