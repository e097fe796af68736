"""From a config and a recipe to the packed store, or to an account of it that takes no memory."""

import dataclasses
from collections.abc import Iterable, Mapping

import torch

from minite._native.model import PackedStore, Shapes, Slot, StoreSpec, plan_store
from minite._native.recipes import name_matches
from minite.model.config import LayerConfig, ModelConfig
from minite.model.lora import LoraOptions
from minite.quant.recipe import Recipe, check_backward
from minite.support.errors import InputError


def create_store(
    config: ModelConfig,
    recipe: Recipe,
    device: torch.device,
    *,
    trainable: bool,
    num_shards: int,
    lora: LoraOptions | None = None,
) -> PackedStore:
    """`num_shards` is 0 unless FSDP2 holds the masters."""
    spare = has_spare_memory(config, device, num_shards)
    spec = _spec(config, recipe, trainable, num_shards > 0, spare, lora)
    ropes = [layer.rope for layer in config.layers]
    tables = {r: r.table(config.max_positions, config.head_dim, device) for r in set(ropes)}
    store = PackedStore(spec, [tables[rope] for rope in ropes])
    _check_layers(recipe, store.linear_layers(), trainable, device)
    return store


def plan(
    config: ModelConfig,
    recipe: Recipe | None = None,
    *,
    sharded: bool = False,
    spare_memory: bool = False,
    lora: LoraOptions | None = None,
) -> list[list[Slot]]:
    """The slots of each block of a learner's store, by default in BF16."""
    recipe = recipe or Recipe.named("bf16")
    return plan_store(_spec(config, recipe, True, sharded, spare_memory, lora))


def shapes_of(slots: Iterable[Slot]) -> Shapes:
    return {name: shape for slot in slots for name, shape in slot.shapes.items()}


def parameter_shapes(config: ModelConfig) -> Shapes:
    return shapes_of(slot for block in plan(config) for slot in block)


def factor_shapes(config: ModelConfig, lora: LoraOptions | None) -> Shapes:
    """Of the adapters' parameters."""
    slots = (slot for block in plan(config, lora=lora) for slot in block)
    return {name: shape for slot in slots for name, shape in slot.factors.items()}


def num_parameters(config: ModelConfig) -> int:
    return sum(slot.size for block in plan(config) for slot in block if not slot.borrowed)


def ample_memory(config: ModelConfig, num_shards: int) -> float:
    """Masters, gradients and AdamW take 16 bytes a parameter. This leaves room for more."""
    return num_parameters(config) * (16 / max(num_shards, 1) + 10)


def device_memory(device: torch.device) -> int:
    """A GPU's bytes, or the share of them that torch lets this process use."""
    index = torch.cuda.current_device() if device.index is None else device.index
    total = torch.cuda.get_device_properties(index).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(index))


def has_spare_memory(config: ModelConfig, device: torch.device, num_shards: int) -> bool:
    """Whether to keep BF16 weights and attention outputs for the backward pass."""
    if device.type != "cuda":
        return True
    return device_memory(device) >= ample_memory(config, num_shards)


def _spec(
    config: ModelConfig,
    recipe: Recipe,
    trainable: bool,
    sharded: bool,
    spare_memory: bool,
    lora: LoraOptions | None,
) -> StoreSpec:
    layers = [_numbers(layer) for layer in config.layers]
    model = _numbers(config)
    if lora:
        model |= {"lora_rank": float(lora.rank), "lora_scale": lora.scale}
        model |= {f"lora_{p}": float(lora.targets in ("all", p)) for p in ("attention", "mlp")}
    return StoreSpec(model, layers, recipe.entries(), trainable, sharded, spare_memory)


def _numbers(config: ModelConfig | LayerConfig) -> dict[str, float]:
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {name: float(value) for name, value in values.items() if isinstance(value, int | float)}


def _check_layers(
    recipe: Recipe, layers: Mapping[str, Mapping[str, str]], learns: bool, device: torch.device
) -> None:
    projections = [name for name in layers if name.endswith("_proj")]
    for pattern, fields in recipe.overrides.items():
        keeps_bf16 = set(fields.values()) <= {"bf16"}
        if not keeps_bf16 and not any(name_matches(pattern, name) for name in projections):
            raise InputError(
                f"the override '{pattern}' matches only embeddings, norms, routers or the head, "
                "which always run in BF16"
            )
    for name in projections if learns else ():
        check_backward(name, layers[name], ".experts." in name, device)
