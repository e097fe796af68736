"""Qwen2 and Qwen2.5: q, k and v always have a bias."""

from typing import Any

from minite.model.keys import Keys, flag, size
from minite.model.windows import windows

ARCHITECTURE = "Qwen2ForCausalLM"
DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


def settings(config: Keys) -> dict[str, Any]:
    return {"qkv_bias": True, "windows": upper_windows(config)}


def upper_windows(config: Keys) -> tuple[int, ...]:
    """With `use_sliding_window`, the layers from `max_window_layers` on slide."""
    first = size(config, "max_window_layers", 28, least=0)
    return windows(config, lambda index: index >= first, flag(config, "use_sliding_window"))
