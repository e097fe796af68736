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
from minite.model.windows import SLIDING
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
    window: int = 0
    """How many keys a query sees, its own among them. With 0 it sees all before it."""
    gelu: bool = False
    post_norms: bool = False

    @property
    def mlp_norm(self) -> str:
        """The name of the norm in front of the MLP."""
        return "pre_feedforward_layernorm" if self.post_norms else "post_attention_layernorm"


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
    ropes: tuple[Rope, ...] = field(default=(), repr=False)
    """Each layer's RoPE, unless all have `rope`."""
    windows: tuple[int, ...] = ()
    """Each layer's sliding window in tokens, or 0 for none. Empty if no layer has one."""
    gelu: bool = False
    """Whether the MLP's gate is GELU in its tanh form, not SiLU."""
    post_norms: bool = False
    """Whether the outputs of attention and of the MLP are normalised too."""
    offset_gains: bool = False
    """Whether a norm's gain is 1 + its weight."""
    embedding_scale: float = 1.0

    @property
    def layers(self) -> tuple[LayerConfig, ...]:
        """The core takes each layer's settings from here, and from nowhere else."""
        flags = self.qk_norm, self.qkv_bias, self.out_bias, self.mlp_bias
        ropes = self.ropes or (self.rope,) * self.num_layers
        windows = self.windows or (0,) * self.num_layers
        return tuple(
            LayerConfig(
                ropes[index],
                self.epsilon,
                *flags,
                sparse=index in self.sparse_layers,
                window=windows[index] if windows[index] < self.max_positions else 0,
                gelu=self.gelu,
                post_norms=self.post_norms,
            )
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
        if family == "gemma3":
            raise InputError(
                "this Gemma 3 checkpoint has a vision model too (model_type gemma3). Save its text "
                "model alone, as docs/architecture.md shows under 'Supported models'"
            )
        if not isinstance(family, str) or family not in FAMILIES:
            raise InputError(
                f"the architecture '{family}' (model_type) is not supported. "
                f"Choose a model of one of these: {', '.join(FAMILIES)}"
            )
        values = {k: v for k, v in {**FAMILIES[family].DEFAULTS, **config}.items() if v is not None}
        own = FAMILIES[family].settings(values)
        _refuse_other_features(values, own)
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
        rope = own.pop("rope", None) or Rope.from_config(values, max_positions)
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
            **(flags | own),
        )

    def to_dict(self) -> dict[str, Any]:
        """A config.json that transformers loads."""
        return copy.deepcopy(self.source) | {
            "architectures": [FAMILIES[self.family].ARCHITECTURE],
            "tie_word_embeddings": self.tied,
        }


def _refuse_other_features(config: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """`own` is what the family has made of the config."""
    if "gelu" not in own and config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"the model's hidden_act must be silu, got {config['hidden_act']!r}")
    if "windows" not in own and SLIDING in str(config.get("layer_types")):
        raise InputError(
            f"the model's layer_types has {SLIDING}, but a {config['model_type']} model has no "
            "sliding window. Correct its model_type, or remove layer_types"
        )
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
