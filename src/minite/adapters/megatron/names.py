"""Hugging Face's names for Megatron's layers, so that one recipe serves learner and sampler."""

import re
from collections.abc import Iterator
from typing import Any

from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import nn

from minite._native.recipes import name_matches
from minite.quant.recipe import Recipe, RecipeLike
from minite.support.errors import InputError

LINEARS = {
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention.linear_proj": ("self_attn.o_proj",),
    "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.linear_fc2": ("mlp.down_proj",),
    "mlp.experts.linear_fc1": ("mlp.experts.gate_up_proj",),
    "mlp.experts.linear_fc2": ("mlp.experts.down_proj",),
    "mlp.shared_experts.linear_fc1": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    "mlp.shared_experts.linear_fc2": ("mlp.shared_expert.down_proj",),
}
"""The layers that each GEMM of a decoder layer stands for."""


def linear_names(index: int, path: str) -> list[str]:
    """For the module at `path` in decoder layer `index`. Empty if recipes do not know it."""
    path = re.sub(r"\.local_experts\.\d+", "", path)
    return [f"model.layers.{index}.{name}" for name in LINEARS.get(path, ())]


def chunks_of(model: Any) -> list[nn.Module]:
    """A model, wrapped or not, or its list of virtual pipeline stages."""
    chunks = list(model) if isinstance(model, list | tuple) else [model]
    for chunk in chunks:
        if not isinstance(chunk, nn.Module) or not hasattr(chunk, "config"):
            raise InputError(f"expected a Megatron model or a list, got {type(chunk).__name__}")
    if not chunks:
        raise InputError("expected a Megatron model, got an empty list")
    return chunks


def decoder_layers(chunk: nn.Module) -> Iterator[tuple[int, nn.Module]]:
    """Each with its index in the whole model."""
    for module in chunk.modules():
        if isinstance(module, TransformerLayer):
            yield module.layer_number - 1, module


def checked_recipe(recipe: RecipeLike, config: Any) -> Recipe:
    """Judged against the whole model, so that all pipeline stages give the same answer."""
    recipe = Recipe.resolve(recipe)
    if recipe.kv_cache != "bf16":
        raise InputError(
            f"Megatron keeps its attention, so the recipe cannot set kv_cache={recipe.kv_cache}"
        )
    gemms = [
        linear_names(index, path)
        for index in range(config.num_layers)
        for path in LINEARS
        if path.rpartition(".")[0] in ("self_attention", *_mlps(config, index))
    ]
    known = ["lm_head", *(name for names in gemms for name in names)]
    for pattern in (*recipe.overrides, *recipe.keep_bf16):
        if not any(name_matches(pattern, name) for name in known):
            raise InputError(
                f"the recipe's pattern '{pattern}' matches no layer. Patterns take Hugging Face's "
                f"names, like {known[1]}"
            )
    for first, *others in gemms:
        if any(recipe.policy_for(other) != recipe.policy_for(first) for other in others):
            fused = " and ".join([first, *others])
            raise InputError(f"the recipe must treat {fused} alike: they are one GEMM")
    return recipe


def _mlps(config: Any, index: int) -> list[str]:
    pattern = config.moe_layer_freq
    sparse = pattern[index] if isinstance(pattern, list) else index % pattern == 0
    if not (sparse and config.num_moe_experts):
        return ["mlp"]
    return ["mlp.experts"] + ["mlp.shared_experts"] * bool(
        config.moe_shared_expert_intermediate_size
    )
