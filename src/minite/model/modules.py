"""The modules that hold the master weights, under Hugging Face's names."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from torch import Tensor, nn

from minite._native.model import ScoringPass


class DecoderLayer(nn.Module):
    """One layer's masters. It is a module with a `forward` so that FSDP2 can wrap it."""

    def __init__(self, index: int, names: Sequence[str]) -> None:
        super().__init__()
        self.index = index
        self._names = [name.removeprefix(f"model.layers.{index}.") for name in names]

    def forward(self, scoring: ScoringPass, x: Tensor, addend: Tensor | None) -> list[Tensor]:
        return scoring.layer(self.index, x, addend, fetch(self, self._names))


def fetch(module: nn.Module, names: Sequence[str]) -> list[Tensor]:
    """Parameters as they are now: wrappers such as FSDP2 swap them around each call."""
    return [attrgetter(name)(module) for name in names]


def register(root: nn.Module, parameters: Mapping[str, nn.Parameter]) -> None:
    """Puts each parameter at its dotted name, adding plain modules on the way."""
    for name, parameter in parameters.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, parameter)
