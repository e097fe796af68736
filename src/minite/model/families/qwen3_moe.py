"""Qwen3-MoE: Qwen3's attention, and a mixture of experts in some or all layers."""

from typing import Any

from minite.model.families import qwen3
from minite.model.keys import Keys, flag, size
from minite.support.errors import InputError

ARCHITECTURE = "Qwen3MoeForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "intermediate_size": 6144,
    "sliding_window": 4096,
}


def settings(config: Keys) -> dict[str, Any]:
    # Here a window is for all layers, whatever these keys say.
    uniform = {key: value for key, value in config.items() if key != "layer_types"}
    return qwen3.settings(uniform | {"max_window_layers": 0}) | _mixture(config)


def _mixture(config: Keys) -> dict[str, Any]:
    count = "num_experts" if "num_experts" in config else "num_local_experts"
    if config.get(count) == 0:
        return {}
    dense = config.get("mlp_only_layers", [])
    if not isinstance(dense, list | tuple) or any(type(index) is not int for index in dense):
        raise InputError(f"the model's mlp_only_layers must be a list of layers, got {dense!r}")
    step = size(config, "decoder_sparse_step", 1)
    layers = range(step - 1, size(config, "num_hidden_layers"), step)
    return {
        "sparse_layers": tuple(index for index in layers if index not in dense),
        "num_experts": size(config, count, 128),
        "top_k": size(config, "num_experts_per_tok", 8),
        "expert_size": size(config, "moe_intermediate_size", 768),
        "normalize_top_k": flag(config, "norm_topk_prob"),
    }
