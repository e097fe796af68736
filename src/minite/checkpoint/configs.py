"""The config keys by which other engines recognise a quantised checkpoint."""

from collections.abc import Mapping
from typing import Any

from minite.model.layouts import (
    BLOCK_SIZE,
    FP8_FORMAT,
    MIXED_FORMAT,
    MODELOPT,
    NVFP4_FORMAT,
    Layout,
    fused_name,
)
from minite.support.build import VERSION

W4A4 = "NVFP4"
W4A16 = "W4A16_NVFP4"
W8A8 = "FP8_PER_CHANNEL_PER_TOKEN"

_NUMBERS = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK_SIZE}
# No `scale_dtype`: compressed-tensors 0.12 rejects the key, and engines' kernels do not read it.
_GROUPED = _NUMBERS | {"strategy": "tensor_group", "symmetric": True}
_GROUPED_INPUTS = _GROUPED | {"dynamic": "local"}
_BYTES = {"num_bits": 8, "type": "float"}
_FP8_GROUP = {
    "weights": _BYTES | {"dynamic": False, "strategy": "channel"},
    "input_activations": _BYTES | {"dynamic": True, "strategy": "token"},
}


def quantization_config(layout: Layout, schemes: Mapping[str, str | None]) -> dict[str, Any]:
    """The part of config.json. `schemes` has each linear layer's, or None."""
    if layout is MODELOPT:
        own = modelopt_config(schemes)
        settings = dict(own["quantization"])
        del settings["kv_cache_quant_algo"]
        return {
            "quant_method": "modelopt",
            "producer": own["producer"],
            "ignore": settings.pop("exclude_modules"),
            "config_groups": _groups(schemes, _NUMBERS, _NUMBERS),
            **settings,
        }
    groups = _groups(schemes, _GROUPED, _GROUPED_INPUTS)
    formats = [FP8_FORMAT if scheme == W8A8 else NVFP4_FORMAT for scheme in _used(schemes)]
    is_mixed = len(set(formats)) > 1
    if is_mixed:
        for group, own_format in zip(groups.values(), formats, strict=True):
            group["format"] = own_format
    return {
        "quant_method": "compressed-tensors",
        "format": MIXED_FORMAT if is_mixed else next(iter(formats), NVFP4_FORMAT),
        "quantization_status": "compressed",
        "ignore": [layer for layer, scheme in schemes.items() if scheme is None],
        "config_groups": groups,
    }


def modelopt_config(schemes: Mapping[str, str | None]) -> dict[str, Any]:
    """The contents of hf_quant_config.json."""
    plain = [layer for layer, scheme in schemes.items() if scheme is None]
    # Some engines match exclusions against the names of their fused layers.
    plain += [fused_name(layer) for layer in plain]
    plain += [
        layer.partition(".experts.")[0] + ".experts" for layer in plain if ".experts." in layer
    ]
    used = _used(schemes)
    settings: dict[str, Any] = {
        "quant_algo": used[0] if len(used) == 1 else "MIXED_PRECISION",
        "kv_cache_quant_algo": None,
        "group_size": BLOCK_SIZE,
        "exclude_modules": list(dict.fromkeys(plain)),
    }
    if used == [W8A8]:
        del settings["group_size"]
    if len(used) > 1:
        settings["quantized_layers"] = {
            layer: {"quant_algo": scheme, "group_size": BLOCK_SIZE}
            for layer, scheme in schemes.items()
            if scheme
        }
    # Loaders take the producer's name for the name of the layout.
    producer = {"name": "modelopt", "version": f"minite-{VERSION}"}
    return {"producer": producer, "quantization": settings}


def _used(schemes: Mapping[str, str | None]) -> list[str]:
    return [scheme for scheme in (W4A4, W4A16, W8A8) if scheme in schemes.values()]


def _groups(
    schemes: Mapping[str, str | None], weights: dict[str, Any], inputs: dict[str, Any]
) -> dict[str, Any]:
    groups = {}
    used = _used(schemes)
    for index, scheme in enumerate(used):
        members = [layer for layer in schemes if schemes[layer] == scheme]
        group = {"targets": members if len(used) > 1 else ["Linear"], "weights": weights}
        own = {W4A4: {"input_activations": inputs}, W4A16: {}, W8A8: _FP8_GROUP}[scheme]
        groups[f"group_{index}"] = group | own
    return groups
