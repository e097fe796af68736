"""A model's sizes, read from a Hugging Face config."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from minite.model.rope import Rope
from minite.support.errors import InputError, suggest

# For each family, transformers' values for keys that a config may leave out.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4, "intermediate_size": 6144},
}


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


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    epsilon: float
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied: bool
    rope: Rope
    stop_tokens: tuple[int, ...]
    source: dict[str, Any] = field(repr=False, compare=False)
    """The Hugging Face config that this was read from."""
    generation: dict[str, Any] = field(repr=False, compare=False)
    sparse_layers: tuple[int, ...] = ()
    """The layers whose MLP is a mixture of experts, which the fields below describe."""
    num_experts: int = 0
    top_k: int = 0
    expert_size: int = 0
    normalize_top_k: bool = False

    @classmethod
    def named(cls, shape: str, **changes: Any) -> ModelConfig:
        if shape.lower() not in SHAPES:
            raise InputError(f"unknown model shape '{shape}'. {suggest(shape, SHAPES)}")
        return cls.from_dict(SHAPES[shape.lower()] | changes)

    @classmethod
    def from_dict(
        cls, config: Mapping[str, Any], generation: Mapping[str, Any] | None = None
    ) -> ModelConfig:
        """Takes the contents of config.json, and of generation_config.json for its stop tokens."""
        family = config.get("model_type")
        if not isinstance(family, str) or family not in _DEFAULTS:
            raise InputError(
                f"the architecture '{family}' (model_type) is not supported. "
                f"Choose a model of one of these: {', '.join(_DEFAULTS)}"
            )
        values = {k: v for k, v in (_DEFAULTS[family] | dict(config)).items() if v is not None}
        _refuse_other_features(values)
        hidden, heads = _size(values, "hidden_size"), _size(values, "num_attention_heads")
        kv_heads = _size(values, "num_key_value_heads", heads)
        if heads % kv_heads:
            raise InputError(
                f"the model's num_attention_heads ({heads}) must be a multiple of its "
                f"num_key_value_heads ({kv_heads})"
            )
        epsilon = values.get("rms_norm_eps", 1e-6)
        if not isinstance(epsilon, int | float) or not 0 <= epsilon < math.inf:
            raise InputError(f"the model's rms_norm_eps must be 0 or more, got {epsilon!r}")
        biased = family != "qwen2" and _flag(values, "attention_bias")
        max_positions = _size(values, "max_position_embeddings")
        rope = Rope.from_config(values, max_positions)
        return cls(
            family=family,
            vocab_size=_size(values, "vocab_size"),
            hidden_size=hidden,
            intermediate_size=_size(values, "intermediate_size"),
            num_layers=_size(values, "num_hidden_layers"),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=_size(values, "head_dim", hidden // heads),
            max_positions=max(max_positions, rope.extended_positions),
            epsilon=float(epsilon),
            qk_norm=family.startswith("qwen3"),
            qkv_bias=biased or family == "qwen2",
            out_bias=biased,
            mlp_bias=family == "llama" and _flag(values, "mlp_bias"),
            tied=_flag(values, "tie_word_embeddings"),
            rope=rope,
            stop_tokens=_stop_tokens(values, generation or {}),
            source=copy.deepcopy(dict(config)),
            generation=copy.deepcopy(dict(generation or {})),
            **(_mixture(values) if family == "qwen3_moe" else {}),
        )

    def to_dict(self) -> dict[str, Any]:
        """A config.json that transformers loads."""
        architecture = f"{self.family.title().replace('_', '')}ForCausalLM"
        return copy.deepcopy(self.source) | {
            "architectures": [architecture],
            "tie_word_embeddings": self.tied,
        }


def _mixture(config: Mapping[str, Any]) -> dict[str, Any]:
    count = "num_experts" if "num_experts" in config else "num_local_experts"
    if config.get(count) == 0:
        return {}
    dense = config.get("mlp_only_layers", [])
    if not isinstance(dense, list | tuple) or any(type(index) is not int for index in dense):
        raise InputError(f"the model's mlp_only_layers must be a list of layers, got {dense!r}")
    step = _size(config, "decoder_sparse_step", 1)
    layers = range(step - 1, _size(config, "num_hidden_layers"), step)
    return {
        "sparse_layers": tuple(index for index in layers if index not in dense),
        "num_experts": _size(config, count, 128),
        "top_k": _size(config, "num_experts_per_tok", 8),
        "expert_size": _size(config, "moe_intermediate_size", 768),
        "normalize_top_k": _flag(config, "norm_topk_prob"),
    }


def _refuse_other_features(config: Mapping[str, Any]) -> None:
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"the model's hidden_act must be silu, got {config['hidden_act']!r}")
    if config.get("use_sliding_window") or "sliding_attention" in str(config.get("layer_types")):
        raise InputError("the model uses sliding-window attention, which is not supported")
    if config.get("quantization_config"):
        raise InputError("the checkpoint is quantised already: use the model's BF16 checkpoint")


def _size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = config.get(key, default)
    if value is None:
        raise InputError(f"the model's config has no {key}")
    if type(value) is not int or not 0 < value < 2**31:
        raise InputError(f"the model's {key} must be a positive integer, got {value!r}")
    return value


def _flag(config: Mapping[str, Any], key: str) -> bool:
    value = config.get(key, False)
    if value not in (True, False):
        raise InputError(f"the model's {key} must be true or false, got {value!r}")
    return bool(value)


def _stop_tokens(*configs: Mapping[str, Any]) -> tuple[int, ...]:
    tokens: list[int] = []
    for config in configs:
        value = config.get("eos_token_id")
        listed = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if any(type(token) is not int for token in listed):
            raise InputError(f"the model's eos_token_id must be token ids, got {value!r}")
        tokens += listed
    return tuple(dict.fromkeys(tokens))
