"""`minite verify`: compares a checkpoint with the model that it was made from."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from minite.checkpoint.behaviour import compare_behaviour
from minite.checkpoint.causes import Fault, likely_cause, relative_error, resembles
from minite.checkpoint.experts import mixed_in_files
from minite.checkpoint.packed import quantized_items
from minite.model import parameter_shapes
from minite.model.files import EMBEDDINGS, HEAD
from minite.model.layouts import (
    BLOCK_SCALES,
    PackedWeight,
    StoredWeight,
    decoded,
    fused_groups,
    fused_name,
    is_linear,
    layer_of,
    split_layers,
    stored_layers,
)
from minite.model.reader import MISSING, ModelReader, TensorError
from minite.quant.recipe import Recipe
from minite.runs.sources import Source

_PLAIN = Recipe.named("bf16")


@dataclass
class Verdict:
    faults: list[Fault] = field(default_factory=list)
    tensors: int = 0
    """How many were compared."""
    exact: bool = False
    """Whether weights and logits had to be equal, or only close."""
    worst_error: float = 0.0
    """The largest relative RMS error of a weight."""
    kl: float | None = None
    """From the model in BF16 to the checkpoint with BF16 activations; None after a fault."""


def verify(
    folder: str | os.PathLike[str], against: str | os.PathLike[str], device: str = "cpu"
) -> Verdict:
    """Compares the tensors and, if they are sound, the logits. `against` may be a run."""
    return _Comparison(Source.find(folder), Source.find(against), device).run()


class _Comparison:
    def __init__(self, copy: Source, model: Source, device: str) -> None:
        self._copy, self._model = ModelReader(copy.folder), ModelReader(model.folder)
        self._device = device
        self._shapes = parameter_shapes(self._model.config)
        self._model.check(self._shapes)
        self._tables = self._model.tables()
        self._recipe = None
        """What made the copy from the model, if that is known."""
        if self._model.layout is None:
            noted = self._copy.notes.get("recipe") if self._copy.layout else "bf16"
            self._recipe = Recipe.resolve(noted) if noted else None
        self._verdict = Verdict(exact=self._recipe is not None)

    def run(self) -> Verdict:
        faults = self._verdict.faults
        faults += self._compare_configs()
        if faults:
            return self._verdict
        own_shapes = parameter_shapes(self._copy.config)
        for malformed in self._copy.faults(own_shapes):
            faults.append(self._explain(malformed))
        broken = {fault.tensor.rpartition(".")[0] for fault in faults}
        broken |= {fault.tensor for fault in faults}
        for group in fused_groups(own_shapes):
            layers = (s for name in group for s in stored_layers(name, own_shapes[name]))
            if broken.isdisjoint([*group, *layers]):
                try:
                    faults += self._compare(group)
                except TensorError as error:
                    faults.append(Fault(error.tensor, error.cause))
        if not faults:
            faults += mixed_in_files(self._copy, own_shapes)
        if not faults:
            self._verdict.kl, found = compare_behaviour(
                self._copy, self._model, self._recipe, self._device
            )
            faults += found
        return self._verdict

    def _compare_configs(self) -> Iterator[Fault]:
        ours, wanted = self._copy.config, self._model.config
        if ours.tied and not wanted.tied:
            yield Fault(HEAD, "is lost: the config ties the head, but the model has its own")
        for setting in dataclasses.fields(wanted):
            found, right = getattr(ours, setting.name), getattr(wanted, setting.name)
            if setting.compare and setting.name not in ("tied", "stop_tokens") and found != right:
                yield Fault("config.json", f"has {setting.name}={found}, but the model has {right}")

    def _explain(self, error: TensorError) -> Fault:
        """Adds the likely cause to a tensor that is missing or has a wrong form."""
        name, cause = error.tensor, error.cause
        if name == HEAD and cause == MISSING and self._model.config.tied:
            cause = "is missing: the tied head was lost. Set tie_word_embeddings to true"
        elif "has shape" in cause:
            layer, _, part = name.rpartition(".")
            found = self._copy.files.headers[name].shape
            is_tiled = len(found) == 1 or (found[0] % 128 == 0 and found[-1] % 4 == 0)
            codes_fit = not any(f.tensor.startswith(layer) for f in self._verdict.faults)
            if part == BLOCK_SCALES and is_tiled and codes_fit:
                cause += ": the block scales look swizzled and padded"
            elif fused_name(layer) != layer:
                cause += ": the fused layer was likely split wrongly"
        return Fault(name, cause)

    def _compare(self, group: list[str]) -> Iterator[Fault]:
        wanted = {name: self._wanted(name) for name in group}
        if not is_linear(group[0]):
            yield from self._compare_plain(group[0], wanted[group[0]])
            return
        layers = {k: v for n in group for k, v in split_layers(n, wanted[n]).items()}
        found = {k: v for n in group for k, v in self._copy.layers(n, wanted[n].shape).items()}
        made = dict(
            quantized_items(group, wanted.__getitem__, self._recipe or _PLAIN, {}, self._tables)
        )
        for siblings in fused_groups(layers):
            gemm = {layer: layers[layer].float() for layer in siblings}
            stored = {layer: found[layer] for layer in siblings}
            wrong = [s for s in siblings if not self._matches(found[s], gemm[s], made.get(s))]
            if all(resembles(decoded(found[layer]).float(), gemm[layer]) for layer in wrong):
                unshared = list(self._unshared_scales(stored))
                yield from unshared
                wrong = [] if unshared else wrong
            yield from (Fault(self._name_of(s), likely_cause(found[s], s, gemm)) for s in wrong)

    def _wanted(self, name: str) -> Tensor:
        if name not in self._shapes:  # A head of its own, where the model ties it.
            name = EMBEDDINGS
        return self._model.read(name, self._shapes[name]).bfloat16()

    def _compare_plain(self, name: str, wanted: Tensor) -> Iterator[Fault]:
        self._verdict.tensors += 1
        values = self._copy.read(name, wanted.shape)
        if torch.equal(values.bfloat16(), wanted):
            return
        values, wanted = values.float(), wanted.float()
        if self._copy.is_packed(layer_of(name)) and resembles(values, wanted):
            return
        cause = f"differs from the model's (relative error {relative_error(values, wanted):.3g})"
        lost = name == HEAD and self._model.config.tied
        yield Fault(name, cause + ": the tied head was lost" * lost)

    def _matches(self, weight: StoredWeight, wanted: Tensor, made: StoredWeight | None) -> bool:
        values = decoded(weight).float()
        self._verdict.tensors += 1
        self._verdict.worst_error = max(self._verdict.worst_error, relative_error(values, wanted))
        if self._recipe is None:
            return resembles(values, wanted)
        return torch.equal(values, wanted if made is None else decoded(made))

    def _unshared_scales(self, stored: Mapping[str, StoredWeight]) -> Iterator[Fault]:
        packed = {name: w for name, w in stored.items() if isinstance(w, PackedWeight)}
        layout = self._copy.layout
        if layout is None or not packed:
            return
        kinds: dict[str, set[float | None]] = {
            layout.outer_scale: {w.multiplier.item() for w in packed.values()},
            layout.input_scale: {w.input_amax for w in packed.values()},
        }
        parts = "/".join(name.rpartition(".")[2] for name in stored)
        for kind, scales in kinds.items():
            if len(scales) > 1:
                cause = f"is one of the unshared scales of {parts}: engines that fuse them keep one"
                yield Fault(f"{next(iter(packed))}.{kind}", cause)

    def _name_of(self, layer: str) -> str:
        layout = self._copy.layout
        return f"{layer}.{layout.codes if layout and self._copy.is_packed(layer) else 'weight'}"
