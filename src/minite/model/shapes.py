"""The configs of well-known models, for random weights at their real sizes."""

from typing import Any


def _qwen3(layers: int, hidden: int, mlp: int, heads: int, tied: bool) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": tied,
        "eos_token_id": 151645,
    }


def _experts(count: int, top_k: int, size: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3_moe",
        "num_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": size,
        "norm_topk_prob": True,
    }


_TINY = _qwen3(2, 128, 256, 4, tied=True) | {
    "vocab_size": 512,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "eos_token_id": 2,
}
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": _TINY,
    "tiny-moe": _TINY | _experts(8, 2, 128),
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49152,
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e5,
        "tie_word_embeddings": True,
        "eos_token_id": 2,
    },
    "qwen3-0.6b": _qwen3(28, 1024, 3072, 16, tied=True),
    "qwen3-1.7b": _qwen3(28, 2048, 6144, 16, tied=True),
    "qwen3-4b": _qwen3(36, 2560, 9728, 32, tied=True),
    "qwen3-8b": _qwen3(36, 4096, 12288, 32, tied=False),
    "qwen3-30b-a3b": _qwen3(48, 2048, 6144, 32, tied=False)
    | _experts(128, 8, 768)
    | {"num_key_value_heads": 4},
}
"""The configs that `Model.from_config` knows by name."""
