"""RoPE settings under each of their spellings, and the table of cosines and sines they give."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minite.support.errors import InputError

# Types whose frequencies follow the sequence's length cannot give a token the same bits throughout.
_KINDS = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    kind: str = "default"
    theta: float = 10000.0
    factor: float = 1.0
    original_positions: float = 0.0
    slow_turns: float = 1.0
    """A frequency that turns fewer times than this in the original positions is fully scaled."""
    fast_turns: float = 1.0
    """One that turns more often than this is left alone. Those between are blended."""
    truncate: bool = True
    magnitude: float = 1.0

    @classmethod
    def from_config(cls, config: Mapping[str, Any], max_positions: int) -> Rope:
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(given, Mapping) or any(isinstance(v, Mapping) for v in given.values()):
            raise InputError(f"the model's RoPE settings must be one flat mapping, got {given!r}")
        settings = {**config, **{key: value for key, value in given.items() if value is not None}}
        kind = given.get("rope_type") or given.get("type") or "default"
        if kind not in _KINDS:
            raise InputError(f"the RoPE type '{kind}' is not supported: only {', '.join(_KINDS)}")

        def number(key: str, default: float | None = None) -> float:
            value = settings.get(key, default)
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise InputError(f"the model's RoPE setting {key} must be positive, got {value!r}")
            return float(value)

        if number("partial_rotary_factor", 1) != 1:
            raise InputError("the model has a partial_rotary_factor, which is not supported")
        theta = number("rope_theta", 10000)
        if kind == "default":
            return cls(theta=theta)
        if kind == "linear":
            return cls(kind, theta, number("factor"))
        original = number("original_max_position_embeddings", max_positions)
        if kind == "llama3":
            turns = number("low_freq_factor"), number("high_freq_factor")
            return cls(kind, theta, number("factor"), original, *turns)
        factor = number("factor", max_positions / original)
        growth = 0.1 * max(math.log(factor), 0)
        magnitude = 1 + growth
        if settings.get("mscale") and settings.get("mscale_all_dim"):
            magnitude = (1 + growth * number("mscale")) / (1 + growth * number("mscale_all_dim"))
        turns = number("beta_slow", 1), number("beta_fast", 32)
        truncate = bool(settings.get("truncate", True))
        magnitude = number("attention_factor", magnitude)
        return cls(kind, theta, factor, original, *turns, truncate, magnitude)

    @property
    def extended_positions(self) -> int:
        """The length that YaRN serves, which configs often leave out of their stated maximum."""
        return int(self.original_positions * self.factor) if self.kind == "yarn" else 0

    def frequencies(self, head_dim: int) -> Tensor:
        plain = 1 / self.theta ** (torch.arange(0, head_dim, 2, device="cpu").float() / head_dim)
        if self.kind == "none":
            return torch.zeros_like(plain)
        if self.kind == "llama3":
            turns = plain * (self.original_positions / math.tau)
            scaled_share = (self.fast_turns - turns) / max(self.fast_turns - self.slow_turns, 1e-3)
        elif self.kind == "yarn":
            first, last = (self._index(t, head_dim) for t in (self.fast_turns, self.slow_turns))
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            scaled_share = (torch.arange(len(plain), device="cpu") - first) / (last - first or 1e-3)
        else:
            return plain / self.factor
        return torch.lerp(plain, plain / self.factor, scaled_share.clamp(0, 1))

    def table(self, positions: int, head_dim: int, device: torch.device) -> Tensor:
        """Float32 [positions, head_dim]: cosines, then sines."""
        steps = torch.arange(positions, dtype=torch.float32, device=device)
        # Angles are FP32, as they were in training. Their cosines go through FP64, so that how
        # torch splits the work between threads does not show in the table.
        angles = (steps[:, None] * self.frequencies(head_dim).to(device)).double()
        return (torch.cat([angles.cos(), angles.sin()], 1) * self.magnitude).float()

    def _index(self, turns: float, head_dim: int) -> float:
        """Which frequency turns that often in the original positions."""
        return head_dim / 2 * math.log(self.original_positions / (turns * math.tau), self.theta)


NO_ROPE = Rope("none")
"""Its table turns nothing, so the kernels need no case for a layer without RoPE."""
