"""SmolLM3: Llama with no RoPE in some layers. Those may have a window."""

from typing import Any

from minite.model.families import llama
from minite.model.keys import Keys, flag, per_layer, size
from minite.model.rope import NO_ROPE, Rope
from minite.model.windows import windows

ARCHITECTURE = "SmolLM3ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def settings(config: Keys) -> dict[str, Any]:
    interval = size(config, "no_rope_layer_interval", 4)
    # Despite its name, the list has 1 for a layer with RoPE.
    turns = per_layer(config, "no_rope_layers", (0, 1), lambda i: int((i + 1) % interval > 0))
    rope = Rope.from_config(config, size(config, "max_position_embeddings"))
    return llama.settings(config) | {
        "ropes": tuple(rope if has_rope else NO_ROPE for has_rope in turns),
        "windows": windows(config, lambda i: not turns[i], flag(config, "use_sliding_window")),
    }
