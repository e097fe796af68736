"""Hugging Face model folders: finding, reading and writing them."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minite.errors import InputError
from minite.model.config import ModelConfig
from minite.model.experts import part_names, unfuse

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def find_folder(name_or_folder: str | os.PathLike[str]) -> Path:
    """A local folder as it is, or else the hub's model of that name, downloaded if need be."""
    name = os.fspath(name_or_folder)
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"the model '{name}' is a file: give the folder that holds config.json")
    if not isinstance(name_or_folder, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"the model folder '{name}' does not exist")

    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # The hub's client and its HTTP library share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"the model '{name}' is not a folder, and the hub did not give it: {reason}"
        ) from None


def read_config(folder: Path) -> ModelConfig:
    generation = folder / "generation_config.json"
    configs = _read_json(folder / "config.json"), generation.exists() and _read_json(generation)
    try:
        return ModelConfig.from_dict(configs[0], configs[1] or None)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None


class WeightFiles:
    """The tensors of a folder's safetensors files, read one at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}
        for path in self._paths():
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise InputError(f"cannot read the weights in {path}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def read(self, name: str, shape: Sequence[int]) -> Tensor:
        """A parameter, put together if the files hold a tensor for each expert."""
        parts = [self[part] for part in self._stored_as(name, shape)]
        return (
            parts[0]
            if len(parts) == 1 and parts[0].dim() == len(shape)
            else torch.cat(parts).view(*shape)
        )

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raises unless the files hold just these parameters."""
        shapes = {k: v for pair in shapes.items() for k, v in self._stored_as(*pair).items()}
        for name, shape in shapes.items():
            if name not in self._files:
                raise InputError(f"{self._folder} has no tensor {name}, which its config calls for")
            stored = self._files[name].get_slice(name)
            if list(stored.get_shape()) != list(shape):
                raise InputError(
                    f"{self._folder}: {name} has shape {stored.get_shape()}, "
                    f"but its config calls for {list(shape)}"
                )
            if stored.get_dtype() not in ("BF16", "F16", "F32", "F64"):
                raise InputError(f"{self._folder}: {name} is {stored.get_dtype()}, not BF16 or F32")
        for name in sorted(self._files.keys() - shapes.keys()):
            if name == HEAD and not torch.equal(self[HEAD], self[EMBEDDINGS]):
                raise InputError(
                    f"{self._folder}: {HEAD} differs from the embeddings, but the config ties "
                    "them: set tie_word_embeddings to false"
                )
            if name != HEAD and not name.endswith("inv_freq"):
                raise InputError(f"{self._folder} has a tensor {name} that its config does not use")

    def _stored_as(self, name: str, shape: Sequence[int]) -> dict[str, Sequence[int]]:
        if name in self._files or len(shape) != 3:
            return {name: shape}
        parts = part_names(name, shape[0])
        return dict.fromkeys(parts, (shape[0] * shape[1] // len(parts), shape[2]))

    def _paths(self) -> list[Path]:
        if (self._folder / _WEIGHTS).exists():
            return [self._folder / _WEIGHTS]
        index = self._folder / _INDEX
        if not index.exists():
            raise InputError(f"{self._folder} has no {_WEIGHTS} or {_INDEX}")
        places = _read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(f, str) for f in places.values()):
            raise InputError(f"{index} needs a weight_map from tensor names to files")
        return [self._folder / file for file in sorted(set(places.values()))]


def write_folder(
    folder: Path, config: ModelConfig, weights: dict[str, Tensor], max_shard_size: int | str
) -> None:
    from huggingface_hub import save_torch_state_dict

    # Every engine reads a tensor for each expert; few read them fused.
    weights = {k: v for name in list(weights) for k, v in unfuse(name, weights.pop(name)).items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_torch_state_dict(weights, folder, max_shard_size=max_shard_size, metadata={"format": "pt"})
    settings = config.to_dict()
    settings.pop("torch_dtype", None)
    settings["dtype"] = str(weights[EMBEDDINGS].dtype).removeprefix("torch.")
    for name, content in (("config", settings), ("generation_config", config.generation)):
        path = folder / f"{name}.json"
        if content:
            path.write_text(json.dumps(content, indent=2) + "\n")
        else:
            path.unlink(missing_ok=True)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content
