"""Hugging Face model folders: finding, reading and writing them."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from minite.model.config import ModelConfig
from minite.model.layouts import unfuse
from minite.support.atomic import unhide
from minite.support.errors import InputError

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# In an adapter's folder: PEFT's two files, and minite's.
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LORA, BASE_CONFIG = "lora.json", "base_config.json"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SIDE_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("*.tiktoken", "chat_template.*", "additional_chat_templates/*.jinja"),
    # What `auto_map` in a config may name. minite never runs them.
    *("tokenization_*.py", "configuration_*.py", "modeling_*.py"),
)


def find_folder(
    name_or_folder: str | os.PathLike[str], weights: bool = True, revision: str | None = None
) -> Path:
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

    patterns = [
        "*.json",
        "*.txt",
        "*.jinja",
        "*.model",
        "*.tables",
        *(["model*.safetensors", ADAPTER_WEIGHTS] if weights else []),
    ]
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except Exception as error:  # The hub's client and its HTTP library share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"the model '{name}' is not a folder, and the hub did not give it: {reason}"
        ) from None


def is_adapter(folder: Path) -> bool:
    if (folder / "config.json").exists():
        return False
    if (folder / ADAPTER_CONFIG).exists() and not (folder / LORA).exists():
        raise InputError(
            f"{folder} holds an adapter without minite's {LORA}, so its base cannot be checked. "
            "Merge it with peft's merge_and_unload, and give the merged model"
        )
    return (folder / LORA).exists()


def read_config(folder: Path) -> ModelConfig:
    """All but the weights, whether or not those are quantised."""
    generation = folder / "generation_config.json"
    file = folder / (BASE_CONFIG if is_adapter(folder) else "config.json")
    configs = read_json(file), generation.exists() and read_json(generation)
    configs[0].pop("quantization_config", None)
    try:
        config = ModelConfig.from_dict(configs[0], configs[1] or None)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    # Read now, as the folder may have changed or gone by the time that a run saves its model.
    paths = (path for pattern in _SIDE_FILES for path in folder.glob(pattern) if path.is_file())
    return replace(config, side_files={str(p.relative_to(folder)): p.read_bytes() for p in paths})


class Header(NamedTuple):
    path: Path
    dtype: str
    shape: list[int]


class WeightFiles:
    """The tensors of a folder's safetensors files. A file stays mapped only while one is held."""

    def __init__(self, folder: Path) -> None:
        self.headers: dict[str, Header] = {}
        paths = weight_paths(folder)
        for path in paths:
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    if name in self.headers:
                        raise InputError(f"{name} is in both {self.headers[name].path} and {path}")
                    stored = file.get_slice(name)
                    self.headers[name] = Header(path, stored.get_dtype(), stored.get_shape())
        self.largest_bytes = max((path.stat().st_size for path in paths), default=0)

    def __getitem__(self, name: str) -> Tensor:
        with _opened(self.headers[name].path) as file:
            return file.get_tensor(name)


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read the weights in {path}: {error}") from None


def weight_paths(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    index = folder / INDEX
    if not index.exists():
        raise InputError(f"{folder} has no {WEIGHTS} or {INDEX}. Pickled weights are never read")
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(f, str) for f in places.values()):
        raise InputError(f"{index} needs a weight_map from tensor names to files")
    # Names are checked, not the files' real paths: the hub's cache is made of symbolic links.
    for name, file in places.items():
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise InputError(f"{index} puts {name} in {file}, which is outside its folder")
    return [folder / file for file in sorted(set(places.values()))]


def write_folder(
    folder: Path, config: ModelConfig, weights: dict[str, Tensor], max_shard_size: int | str
) -> None:
    from huggingface_hub import save_torch_state_dict

    # Every engine reads a tensor for each expert; few read them fused.
    weights = {k: v for name in list(weights) for k, v in unfuse(name, weights.pop(name)).items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_torch_state_dict(weights, folder, max_shard_size=max_shard_size, metadata={"format": "pt"})
    for file in weight_paths(folder):
        unhide(file)
    write_config(folder, config, str(weights[EMBEDDINGS].dtype).removeprefix("torch."))


def write_config(folder: Path, config: ModelConfig, dtype: str) -> None:
    """Writes all of a model's folder but its weights. Whatever saves a model calls this.

    Side files are copied byte for byte: saved by transformers, they would take a form that its
    older versions cannot read. A tokenizer that is in the folder already stays.
    """
    settings = config.to_dict() | {"dtype": dtype}
    if "torch_dtype" in settings:  # The only spelling that older readers know.
        settings["torch_dtype"] = dtype
    for name, content in (("config", settings), ("generation_config", config.generation)):
        path = folder / f"{name}.json"
        if content:
            path.write_text(json.dumps(content, indent=2) + "\n")
        else:
            path.unlink(missing_ok=True)
    if not any((folder / name).exists() for name in _TOKENIZERS):
        for name, data in config.side_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content
