"""Reads a model's parameters from a folder: plain or quantised, with experts fused or apart."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minite.model.files import EMBEDDINGS, HEAD, WeightFiles, is_adapter, read_config, read_json
from minite.model.layouts import (
    BLOCK_SCALES,
    BLOCK_SIZE,
    COMPRESSED_TENSORS,
    FP8_FORMAT,
    INPUT_RANGE,
    MIXED_FORMAT,
    MODELOPT,
    NOTES_FILE,
    NVFP4_FORMAT,
    Fp8Weight,
    Layout,
    PackedWeight,
    StoredWeight,
    decoded,
    is_linear,
    split_layers,
    stored_layers,
)
from minite.model.lora import merged
from minite.model.lora_files import SavedAdapter
from minite.model.rounding import read_tables
from minite.support.errors import InputError

Shapes = Mapping[str, Sequence[int]]

MISSING = "is missing"

_FLOATS = ("BF16", "F16", "F32", "F64")
_FP8 = "F8_E4M3"
_E4M3_NAN = 0x7F
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION", "FP8_PER_CHANNEL_PER_TOKEN")
_TENSOR_FORMATS = (NVFP4_FORMAT, FP8_FORMAT, MIXED_FORMAT)
# Another engine's scales for its KV cache. Ours are per token.
_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale")


class TensorError(InputError):
    """One tensor of a checkpoint is at fault."""

    def __init__(self, folder: Path, tensor: str, cause: str) -> None:
        said = f" has no tensor {tensor}, which its config calls for" if cause == MISSING else None
        super().__init__(f"{folder}{said or f': {tensor} {cause}'}")
        self.tensor, self.cause = tensor, cause


class _Wanted(NamedTuple):
    dtypes: Sequence[str]
    shapes: Sequence[Sequence[int]]
    """Empty allows any."""
    required: bool = True


class ModelReader:
    """
    Attributes:
        adapter: None unless the folder holds only adapters. `files` are then their base's.
        layout: None unless the checkpoint is quantised.
        notes: what minite's export adds; empty for other checkpoints.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_config(folder)
        self.adapter = SavedAdapter(folder) if is_adapter(folder) else None
        self.factors = self.adapter.factors(self.config) if self.adapter else {}
        self._base = self.adapter.base.folder if self.adapter else folder
        self.layout, self._scales_all_inputs = (
            (None, False) if self.adapter else _read_layout(folder)
        )
        self.files = WeightFiles(self._base)
        self.notes = _read_notes(folder / NOTES_FILE) if self.layout else {}

    def check(self, shapes: Shapes) -> None:
        """Raises unless the files hold just these parameters."""
        for fault in self.faults(shapes):
            raise fault

    def faults(self, shapes: Shapes) -> Iterator[TensorError]:
        """What is wrong with the tensors' names, types and shapes."""
        wanted = {k: v for item in shapes.items() for k, v in self._wanted(*item).items()}
        headers = self.files.headers
        for name, (dtypes, sizes, required) in wanted.items():
            if name not in headers:
                if required:
                    yield self._error(name, MISSING)
            elif headers[name].dtype not in dtypes:
                yield self._error(name, f"is {headers[name].dtype}, not {' or '.join(dtypes[:3])}")
            elif sizes and headers[name].shape not in map(list, sizes):
                found, right = headers[name].shape, list(sizes[0])
                yield self._error(name, f"has shape {found}, but the config calls for {right}")
        unused = ("inv_freq", *(_CACHE_SCALES if self.layout else ()))
        for name in sorted(headers.keys() - wanted.keys()):
            if name != HEAD and not name.endswith(unused):
                yield self._error(name, "is a tensor that the config does not use")
            elif name == HEAD and not self._head_is_embeddings():
                cause = "differs from the embeddings, but the config ties them"
                yield self._error(name, f"{cause}: set tie_word_embeddings to false")

    def tables(self) -> dict[str, Tensor]:
        return read_tables(self._base)

    def read(self, parameter: str, shape: Sequence[int]) -> Tensor:
        """A parameter's values: decoded if they are quantised, and merged with their adapter."""
        base = self.read_base(parameter, shape)
        if self.adapter is None:
            return base
        return merged(parameter, base.bfloat16(), self.factors, self.adapter.options.scale)

    def read_base(self, parameter: str, shape: Sequence[int]) -> Tensor:
        if self._is_plain(parameter):
            return self.files[parameter]
        parts = [decoded(part) for part in map(self._layer, stored_layers(parameter, shape))]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(*shape)

    def layers(self, parameter: str, shape: Sequence[int]) -> Mapping[str, StoredWeight]:
        """A linear weight as its `stored_layers`."""
        if self.adapter or self._is_plain(parameter):
            return split_layers(parameter, self.read(parameter, shape))
        return {layer: self._layer(layer) for layer in stored_layers(parameter, shape)}

    def is_packed(self, layer: str) -> bool:
        return self.layout is not None and self._dtype(f"{layer}.{self.layout.codes}") == "U8"

    def is_fp8(self, layer: str) -> bool:
        return self.layout is not None and self._dtype(f"{layer}.weight") == _FP8

    @property
    def has_nvfp4(self) -> bool:
        return any(self.is_packed(name.rpartition(".")[0]) for name in self.files.headers)

    @cached_property
    def is_w8a8(self) -> bool:
        """Whether its FP8 layers are known to be meant for FP8 inputs with a scale for each token.

        In another tool's mix with NVFP4 they may not be.
        """
        is_own = any(map(self.is_fp8, self.notes.get("layers", ())))
        return self.layout is not None and (is_own or not self.has_nvfp4)

    def block_scales(self, layer: str) -> Tensor:
        name = f"{layer}.{BLOCK_SCALES}"
        scales = self.files[name].view(torch.uint8)
        if scales.max() >= _E4M3_NAN:
            raise self._error(name, "holds an invalid block scale: NaN or negative")
        return scales

    def input_amax(self, layer: str) -> float | None:
        """The largest input that a packed layer was calibrated for, if it was."""
        assert self.layout is not None
        name = f"{layer}.{self.layout.input_scale}"
        if name not in self.files.headers:
            return None
        stored, noted = self._outer_scale(name), self.noted(layer).get("input_amax")
        if noted is not None and self.layout.stored(noted, INPUT_RANGE).item() == stored:
            return noted
        amax = INPUT_RANGE / stored if self.layout.divides else INPUT_RANGE * stored
        return min(amax, torch.finfo(torch.float32).max)

    def noted(self, layer: str) -> dict[str, float]:
        return self.notes.get("layers", {}).get(layer, {})

    def _layer(self, layer: str) -> StoredWeight:
        if self.is_packed(layer):
            return self._packed(layer)
        weight = self.files[f"{layer}.weight"]
        return self._fp8(layer, weight) if self.is_fp8(layer) else weight

    def _packed(self, layer: str) -> PackedWeight:
        assert self.layout is not None
        stored, noted = self._outer_scale(f"{layer}.{self.layout.outer_scale}"), self.noted(layer)
        # The notes restore the last bit of the outer scale, but never overrule the tensor.
        amax, span = noted.get("amax", 0.0), noted.get("span", 0.0)
        if not span or self.layout.stored(amax, span).item() != stored:
            amax, span = (1.0, stored) if self.layout.divides else (stored, 1.0)
        codes = self.files[f"{layer}.{self.layout.codes}"]
        return PackedWeight(codes, self.block_scales(layer), amax, span, self.input_amax(layer))

    def _outer_scale(self, name: str) -> float:
        scale = self.files[name].float().item()
        if not 0 < scale < math.inf:
            raise self._error(name, f"is {scale}, an invalid scale: it must be positive and finite")
        return scale

    def _fp8(self, layer: str, weight: Tensor) -> Fp8Weight:
        name = f"{layer}.{BLOCK_SCALES}"
        scale = self.files[name].float()
        if scale.numel() not in (1, len(weight)) or not scale.isfinite().all():
            raise self._error(name, "must be finite, and one for the tensor or one for each row")
        codes = weight.view(torch.uint8)
        if (codes & _E4M3_NAN).max() == _E4M3_NAN:  # The kernels would take it for a number.
            raise self._error(f"{layer}.weight", "holds NaN")
        return Fp8Weight(codes, scale.flatten().expand(len(weight)).contiguous())

    def _wanted(self, parameter: str, shape: Sequence[int]) -> dict[str, _Wanted]:
        if self._is_plain(parameter):
            return {parameter: _Wanted(_FLOATS, [shape])}
        wanted: dict[str, _Wanted] = {}
        for layer, (rows, columns) in stored_layers(parameter, shape).items():
            parts = {"weight": _Wanted(_FLOATS, [[rows, columns]])}
            if self.layout and self.is_packed(layer):
                one_number = _Wanted(_FLOATS, [[], [1]])
                parts = {
                    self.layout.codes: _Wanted(["U8"], [[rows, columns // 2]]),
                    BLOCK_SCALES: _Wanted([_FP8, "U8"], [[rows, columns // BLOCK_SIZE]]),
                    self.layout.outer_scale: one_number,
                    self.layout.input_scale: one_number._replace(required=self._scales_all_inputs),
                }
            elif self.is_fp8(layer):
                parts = {
                    "weight": _Wanted([_FP8], [[rows, columns]]),
                    BLOCK_SCALES: _Wanted(_FLOATS, []),
                    "input_scale": _Wanted(_FLOATS, [], required=False),
                }
            wanted |= {f"{layer}.{part}": form for part, form in parts.items()}
        return wanted

    def _is_plain(self, parameter: str) -> bool:
        """Whether the parameter is one unquantised tensor, or else must be."""
        return self._dtype(parameter) in _FLOATS or not (is_linear(parameter) or parameter == HEAD)

    def _head_is_embeddings(self) -> bool:
        comparable = self._dtype(HEAD) in _FLOATS and self._dtype(EMBEDDINGS) in _FLOATS
        return comparable and torch.equal(self.files[HEAD], self.files[EMBEDDINGS])

    def _dtype(self, name: str) -> str | None:
        return self.files.headers[name].dtype if name in self.files.headers else None

    def _error(self, tensor: str, cause: str) -> TensorError:
        return TensorError(self.folder, tensor, cause)


def _read_layout(folder: Path) -> tuple[Layout | None, bool]:
    """The layout, and whether the config says that every NVFP4 layer has an input scale."""
    path, own = folder / "config.json", folder / "hf_quant_config.json"
    settings = read_json(path).get("quantization_config")
    if not settings and own.exists():
        path, settings = own, read_json(own) | {"quant_method": "modelopt"}
    if not settings:
        return None, False
    try:
        method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
        if str(method).startswith("modelopt"):
            kind = str(settings.get("quantization", settings).get("quant_algo")).upper()
            if kind in _MODELOPT_ALGORITHMS:
                return MODELOPT, kind == "NVFP4"
        else:
            kind = settings.get("format", method)
            if settings.get("transform_config"):
                kind = "transforms"
            if method == COMPRESSED_TENSORS.name and kind in _TENSOR_FORMATS:
                inputs = [g.get("input_activations") for g in settings["config_groups"].values()]
                if kind != FP8_FORMAT or all(
                    one and one.get("strategy") == "token" for one in inputs
                ):
                    return COMPRESSED_TENSORS, all(one and one["num_bits"] == 4 for one in inputs)
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{path} has damaged quantisation settings") from None
    raise InputError(
        f"{path}: the checkpoint is quantised with {kind}. minite reads plain NVFP4 from ModelOpt "
        "or compressed-tensors, and their FP8 with a scale for each token: use such a checkpoint, "
        "or the model's BF16 one"
    )


def _read_notes(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    notes = read_json(path)
    try:
        numbers = [number for layer in notes["layers"].values() for number in layer.values()]
        is_sound = notes["format_version"] == 1 and all(0 <= x < math.inf for x in numbers)
    except (AttributeError, KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise InputError(f"{path} is damaged or from a newer minite. The model loads without it")
    return notes
