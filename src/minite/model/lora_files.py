"""An adapter's folder: PEFT's two files, and beside them all of a model but its weights."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from minite.model import files
from minite.model.config import ModelConfig
from minite.model.lora import ENDINGS, LoraOptions
from minite.model.lora_base import Base
from minite.model.store import factor_shapes
from minite.support.atomic import unhide, writing
from minite.support.errors import InputError

_VERSION = 1
# PEFT wraps a module of experts once for each parameter, with the first inside the second.
_PEFT_MODULES = {"experts.gate_up_proj": "experts.base_layer", "experts.down_proj": "experts"}


class SavedAdapter:
    """Opening one finds its base, and checks that it is unchanged."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        record = files.read_json(folder / files.LORA)
        try:
            self.options = LoraOptions(**record["lora"])
            if record["format_version"] != _VERSION or not self.options.rank:
                raise KeyError
            self.base = Base.find(folder, record["base"])
        except (KeyError, TypeError):
            raise InputError(f"{folder / files.LORA} is damaged or from a newer minite") from None

    def factors(self, config: ModelConfig) -> dict[str, Tensor]:
        """Float32, on the CPU, under the model's names."""
        file = self._folder / files.ADAPTER_WEIGHTS
        try:
            stored = load_file(file)
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot read the adapters in {file}: {error}") from None
        factors = {}
        for name, shape in factor_shapes(config, self.options).items():
            key, wanted = _peft_name(name), _peft_shape(name, shape)
            if key not in stored or list(stored[key].shape) != wanted:
                raise InputError(f"{file} lacks {key} of shape {wanted}, as {self.options} needs")
            factors[name] = _from_peft(name, stored.pop(key).float(), shape)
        if stored:
            raise InputError(f"{file} holds {min(stored)}, which {self.options} does not use")
        return factors


def write_adapter(
    folder: Path,
    config: ModelConfig,
    options: LoraOptions,
    base: Base,
    factors: Mapping[str, Tensor],
) -> None:
    if (folder / "config.json").exists():
        raise InputError(f"{folder} holds a whole model: save the adapter in another folder")
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {_peft_name(n): _to_peft(n, factor.detach()).cpu() for n, factor in factors.items()}
    with writing(file := folder / files.ADAPTER_WEIGHTS):
        save_file(tensors, file, {"format": "pt"})
    unhide(file)
    files.write_config(folder, config, "bfloat16")
    # transformers takes a folder with a config.json for a whole model.
    (folder / "config.json").replace(folder / files.BASE_CONFIG)
    record = {"format_version": _VERSION, "lora": asdict(options), "base": base.record_for(folder)}
    settings = {files.ADAPTER_CONFIG: _peft_config(options, base, factors), files.LORA: record}
    for name, content in settings.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _peft_config(options: LoraOptions, base: Base, names: Iterable[str]) -> dict[str, Any]:
    layers = [name.removesuffix(ENDINGS[0]) for name in names if name.endswith(ENDINGS[0])]
    experts = sorted({layer[layer.index("mlp.") :] for layer in layers if ".experts." in layer})
    # Beside experts, PEFT would take a bare `gate_proj` to mean theirs too.
    modules = {
        layer if experts and ".mlp." in layer else layer.rpartition(".")[2]
        for layer in layers
        if ".experts." not in layer
    }
    name, revision = base.on_hub or (str(base.folder), None)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": options.rank,
        "lora_alpha": int(options.alpha) if options.alpha % 1 == 0 else options.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(modules),
    } | ({"target_parameters": experts} if experts else {})


def _peft_name(name: str) -> str:
    module, _, letter = name.rpartition("_lora_")
    for ours, theirs in _PEFT_MODULES.items():
        module = module.replace(ours, theirs)
    return f"base_model.model.{module}.lora_{letter}.weight"


def _peft_shape(name: str, shape: list[int]) -> list[int]:
    """Of experts, A is [experts * rank, k] and B is [n, rank * experts]."""
    if len(shape) == 2:
        return shape
    experts, rows, columns = shape
    return [experts * rows, columns] if name.endswith(ENDINGS[0]) else [rows, columns * experts]


def _to_peft(name: str, factor: Tensor) -> Tensor:
    is_turned = factor.dim() == 3 and name.endswith(ENDINGS[1])
    ordered = factor.movedim(0, -1) if is_turned else factor
    return ordered.reshape(_peft_shape(name, list(factor.shape))).contiguous()


def _from_peft(name: str, stored: Tensor, shape: list[int]) -> Tensor:
    if len(shape) == 3 and name.endswith(ENDINGS[1]):
        return stored.view(*shape[1:], shape[0]).movedim(-1, 0).contiguous()
    return stored.view(shape)
