"""`minite export`: writes a model as a folder that other engines load."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from minite._native import resolve_device
from minite.checkpoint import configs, experts
from minite.checkpoint.calibration import calibrate
from minite.checkpoint.origin import Origin, find_origin
from minite.checkpoint.packed import (
    Item,
    check_exportable,
    check_fp8,
    find_layout,
    quantized_items,
    stored_tensors,
)
from minite.data.examples import DataOptions
from minite.model import Model, ModelConfig, files, parameter_shapes
from minite.model.layouts import (
    MODELOPT,
    NOTES_FILE,
    Fp8Weight,
    Layout,
    PackedWeight,
    decoded,
    is_linear,
    layer_of,
    stored_layers,
)
from minite.model.lora_files import SavedAdapter
from minite.model.reader import ModelReader, Shapes
from minite.model.rounding import write_tables
from minite.quant.recipe import Recipe, RecipeLike
from minite.support.atomic import replacing, unhide
from minite.support.errors import InputError


def export(
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: str = "modelopt",
    recipe: RecipeLike | None = None,
    *,
    data: DataOptions | str | os.PathLike[str] | None = None,
    input_amax: Mapping[str, float] | None = None,
    calibration_prompts: int = 64,
    device: str = "cpu",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Exports a `Model`, a folder or a run, and returns a summary. `out` appears only when whole.

    W4A4 needs static input scales: `input_amax`, or prompts in `data` to calibrate them on. With
    neither, the export is W4A16. For a run, `recipe` and `data` default to its own, and for a
    `Model`, `recipe` and `input_amax`.
    """
    layout, origin = find_layout(format), find_origin(model, device)
    return write_export(
        origin, out, layout, recipe, data, input_amax, calibration_prompts, device, overwrite
    )


def write_export(
    source: Origin,
    out: str | os.PathLike[str],
    layout: Layout | None,
    recipe: RecipeLike | None,
    data: DataOptions | str | os.PathLike[str] | None = None,
    input_amax: Mapping[str, float] | None = None,
    calibration_prompts: int = 64,
    device: str = "cpu",
    overwrite: bool = False,
) -> dict[str, Any]:
    """`export`, for weights that come from anywhere."""
    target = Path(out).expanduser()
    check_target(target, source.folder, overwrite)
    shapes = parameter_shapes(source.config)

    notes: dict[str, Any] = {"format_version": 1, "layers": {}}
    if reader := source.quantised:
        if recipe is not None or data is not None or input_amax is not None:
            raise InputError(
                f"{reader.folder} is quantised already, so only its format can change: give no "
                "recipe or data, or export from its BF16 checkpoint"
            )
        if layout:
            experts.refuse(experts.mixed_in_files(reader, shapes))
        if reader.is_w8a8:
            stored = (layer for item in shapes.items() for layer in stored_layers(*item))
            check_fp8(layout, filter(reader.is_fp8, stored), reader.has_nvfp4)
        notes["recipe"] = reader.notes.get("recipe")
        items = _stored_items(reader, shapes)
    else:
        chosen = (
            Recipe.resolve(recipe or source.recipe or "nvfp4") if layout else Recipe.named("bf16")
        )
        check_exportable(chosen, shapes, layout)
        policies = [chosen.policy_for(layer_of(name)) for name in shapes if is_linear(name)]
        if layout and all(policy["weights"] == "bf16" for policy in policies):
            raise InputError(
                f"the recipe {chosen} quantises nothing: give --recipe nvfp4, or --format bf16"
            )
        data = DataOptions(os.fspath(data)) if isinstance(data, str | os.PathLike) else data
        if input_amax is None and any(policy["activations"] == "nvfp4" for policy in policies):
            input_amax = source.input_amax
            if data := data or source.prompts():
                experts.refuse(experts.mixed_by_recipe(chosen, shapes))  # before the wait
                input_amax = calibrate(source.load, chosen, data, calibration_prompts)
        scales = input_amax or {}
        experts.refuse(experts.mixed_by_recipe(chosen, shapes, scales))
        notes["recipe"], place = chosen.to_dict(), resolve_device(device)
        items = quantized_items(
            shapes, lambda name: source.read(name).to(place), chosen, scales, source.rounding
        )

    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target.resolve()) as draft:
        draft.mkdir()
        tensors = _noting(items, layout, notes["layers"])
        num_bytes = _write_shards(draft, tensors, source.shard_bytes)
        schemes = _schemes(shapes, notes["layers"])
        _write_settings(draft, source.config, layout, schemes, notes)
        write_tables(draft, {} if layout else source.rounding)
    used = list(schemes.values())
    counts = {"w4a4": configs.W4A4, "w4a16": configs.W4A16, "bf16": None}
    layers = {name: used.count(scheme) for name, scheme in counts.items()}
    if configs.W8A8 in used:
        layers["w8a8"] = used.count(configs.W8A8)
    format = layout.name if layout else "bf16"
    return {"out": str(target), "format": format, "bytes": num_bytes, "layers": layers}


def check_target(target: Path, source: Path | None, overwrite: bool) -> None:
    """Raises unless a model made from `source` may take the place of `target`."""
    if not target.exists():
        return
    if not target.is_dir():
        raise InputError(f"{target} is a file, not a folder")
    base = SavedAdapter(source).base.folder if source and files.is_adapter(source) else None
    kept = filter(None, (source, base, Path.cwd()))
    if any(folder.resolve().is_relative_to(target.resolve()) for folder in kept):
        raise InputError(f"{target} holds the model or the working folder: choose another --out")
    if any(target.iterdir()):
        if not overwrite:
            raise InputError(f"{target} exists. Choose another --out, or give --overwrite")
        if not (target / "config.json").exists():
            raise InputError(f"{target} is not a model's folder, so --overwrite will not delete it")


def _stored_items(reader: ModelReader, shapes: Shapes) -> Iterator[Item]:
    for name, shape in shapes.items():
        if not is_linear(name):
            yield name, reader.read(name, shape).bfloat16()
            continue
        for layer, weight in reader.layers(name, shape).items():
            is_plain = isinstance(weight, Tensor) or (reader.is_fp8(layer) and not reader.is_w8a8)
            yield (f"{layer}.weight", decoded(weight).bfloat16()) if is_plain else (layer, weight)


def _noting(
    items: Iterable[Item], layout: Layout | None, notes: dict[str, dict[str, float]]
) -> Iterator[tuple[str, Tensor]]:
    """The items' tensors. The exact scales of packed ones go into `notes` on the way."""
    for name, value in items:
        if layout and isinstance(value, PackedWeight):
            scales = {"amax": value.amax, "span": value.span, "input_amax": value.input_amax}
            notes[name] = {key: scale for key, scale in scales.items() if scale is not None}
        elif layout and isinstance(value, Fp8Weight):
            notes[name] = {}  # Its tensors say all.
        yield from stored_tensors((name, value), layout).items()


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: int) -> int:
    shard: dict[str, Tensor] = {}
    contents: list[list[str]] = []
    total = held = 0

    def flush() -> None:
        file = folder / str(len(contents))
        try:
            save_file(shard, file, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"could not write the export: {error}") from None
        unhide(file)
        contents.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and held + tensor.nbytes > limit:
            flush()
            held = 0
        # A view would keep its whole source in memory.
        shard[name] = tensor.to("cpu", copy=True)
        held, total = held + tensor.nbytes, total + tensor.nbytes
    flush()

    places: dict[str, str] = {}
    for index, names in enumerate(contents):
        file = f"model-{index + 1:05d}-of-{len(contents):05d}.safetensors"
        (folder / str(index)).rename(folder / (file if len(contents) > 1 else files.WEIGHTS))
        places |= dict.fromkeys(names, file)
    if len(contents) > 1:
        _write_json(folder / files.INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    return total


def _schemes(shapes: Shapes, packed: Mapping[str, Mapping[str, float]]) -> dict[str, str | None]:
    """How each linear layer is stored, the head and the routers included."""
    matrices = {name: shape for name, shape in shapes.items() if len(shape) > 1}
    matrices[files.HEAD] = matrices.pop(files.EMBEDDINGS)
    schemes = dict.fromkeys(layer for item in matrices.items() for layer in stored_layers(*item))
    return schemes | {
        layer: configs.W4A4 if "input_amax" in scales else configs.W4A16 if scales else configs.W8A8
        for layer, scales in packed.items()
    }


def _write_settings(
    folder: Path,
    config: ModelConfig,
    layout: Layout | None,
    schemes: Mapping[str, str | None],
    notes: dict[str, Any],
) -> None:
    if layout:
        quantization = {"quantization_config": configs.quantization_config(layout, schemes)}
        config = replace(config, source=config.source | quantization)
        _write_json(folder / NOTES_FILE, notes)
    if layout is MODELOPT:
        _write_json(folder / "hf_quant_config.json", configs.modelopt_config(schemes))
    files.write_config(folder, config, "bfloat16")


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
