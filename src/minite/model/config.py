"""A model's sizes, read from a Hugging Face config."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from minite.model.families import FAMILIES
from minite.model.keys import flag, size
from minite.model.rope import Rope
from minite.model.shapes import SHAPES
from minite.support.errors import InputError, suggest


@dataclass(frozen=True)
class LayerConfig:
    """What may differ from one decoder layer to the next."""

    rope: Rope
    epsilon: float
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    sparse: bool
    """Whether its MLP is a mixture of experts."""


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
    side_files: Mapping[str, bytes] = field(default_factory=dict, repr=False, compare=False)
    """The tokenizer and chat templates beside config.json, by their paths in its folder."""

    @property
    def layers(self) -> tuple[LayerConfig, ...]:
        """The core takes each layer's settings from here, and from nowhere else."""
        flags = self.qk_norm, self.qkv_bias, self.out_bias, self.mlp_bias
        return tuple(
            LayerConfig(self.rope, self.epsilon, *flags, sparse=index in self.sparse_layers)
            for index in range(self.num_layers)
        )

    @classmethod
    def named(cls, shape: str, **changes: Any) -> ModelConfig:
        """A built-in shape such as "qwen3-4b", with changes to the keys of its config.json."""
        if shape.lower() not in SHAPES:
            raise InputError(f"unknown model shape '{shape}'. {suggest(shape, SHAPES)}")
        return cls.from_dict(SHAPES[shape.lower()] | changes)

    @classmethod
    def from_dict(
        cls, config: Mapping[str, Any], generation: Mapping[str, Any] | None = None
    ) -> ModelConfig:
        """Takes the contents of config.json, and of generation_config.json for its stop tokens."""
        family = config.get("model_type")
        if not isinstance(family, str) or family not in FAMILIES:
            raise InputError(
                f"the architecture '{family}' (model_type) is not supported. "
                f"Choose a model of one of these: {', '.join(FAMILIES)}"
            )
        values = {k: v for k, v in {**FAMILIES[family].DEFAULTS, **config}.items() if v is not None}
        _refuse_other_features(values)
        hidden, heads = size(values, "hidden_size"), size(values, "num_attention_heads")
        kv_heads = size(values, "num_key_value_heads", heads)
        if heads % kv_heads:
            raise InputError(
                f"the model's num_attention_heads ({heads}) must be a multiple of its "
                f"num_key_value_heads ({kv_heads})"
            )
        epsilon = values.get("rms_norm_eps", 1e-6)
        if not isinstance(epsilon, int | float) or not 0 <= epsilon < math.inf:
            raise InputError(f"the model's rms_norm_eps must be 0 or more, got {epsilon!r}")
        flags: dict[str, Any] = dict.fromkeys(
            ("qk_norm", "qkv_bias", "out_bias", "mlp_bias"), False
        )
        max_positions = size(values, "max_position_embeddings")
        rope = Rope.from_config(values, max_positions)
        return cls(
            family=family,
            vocab_size=size(values, "vocab_size"),
            hidden_size=hidden,
            intermediate_size=size(values, "intermediate_size"),
            num_layers=size(values, "num_hidden_layers"),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=size(values, "head_dim", hidden // heads),
            max_positions=max(max_positions, rope.extended_positions),
            epsilon=float(epsilon),
            tied=flag(values, "tie_word_embeddings"),
            rope=rope,
            stop_tokens=_stop_tokens(values, generation or {}),
            source=copy.deepcopy(dict(config)),
            generation=copy.deepcopy(dict(generation or {})),
            **(flags | FAMILIES[family].settings(values)),
        )

    def to_dict(self) -> dict[str, Any]:
        """A config.json that transformers loads."""
        return copy.deepcopy(self.source) | {
            "architectures": [FAMILIES[self.family].ARCHITECTURE],
            "tie_word_embeddings": self.tied,
        }


def _refuse_other_features(config: Mapping[str, Any]) -> None:
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"the model's hidden_act must be silu, got {config['hidden_act']!r}")
    if config.get("use_sliding_window") or "sliding_attention" in str(config.get("layer_types")):
        raise InputError("the model uses sliding-window attention, which is not supported")
    if config.get("quantization_config"):
        raise InputError("the checkpoint is quantised already: use the model's BF16 checkpoint")


def _stop_tokens(*configs: Mapping[str, Any]) -> tuple[int, ...]:
    tokens: list[int] = []
    for config in configs:
        value = config.get("eos_token_id")
        listed = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if any(type(token) is not int for token in listed):
            raise InputError(f"the model's eos_token_id must be token ids, got {value!r}")
        tokens += listed
    return tuple(dict.fromkeys(tokens))
