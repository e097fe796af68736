"""The gap in a set of responses, and what each correction would make of it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minite.diagnosis.responses import Response
from minite.objective import (
    LossOptions,
    gap_statistics,
    loss_normalizers,
    policy_loss,
    token_weights,
)
from minite.runs.histogram import gap_histogram
from minite.support.errors import InputError

CORRECTIONS = {name: LossOptions(name) for name in ("tis", "icepop", "masked_is", "triage")}

# Small enough for a chunk's temporaries to stay in the cache.
_CHUNK_TOKENS = 1 << 18


def analyze(responses: Iterable[Response], tail_threshold: float | None = None) -> dict[str, Any]:
    """The statistics of `gap_statistics`, a histogram, and figures for each correction."""
    gaps, masks = [], []
    advantages: list[float | None] = []
    for response in responses:
        assert response.learner_log_probs is not None
        if advantages and (response.advantage is None) != (advantages[0] is None):
            raise InputError(f"{response.where}: 'advantage' must be in every record or in none")
        gap = np.zeros(len(response.mask), np.float32)
        np.subtract(
            response.learner_log_probs, response.sampler_log_probs, gap, where=response.mask
        )
        gaps.append(gap)
        masks.append(response.mask)
        advantages.append(response.advantage)
    if not any(mask.any() for mask in masks):
        raise InputError("no response has an unmasked token")

    known = [advantage for advantage in advantages if advantage is not None]
    totals = {name: _Totals(options) for name, options in CORRECTIONS.items()}
    if not known:
        del totals["triage"]
    histogram = np.array(gap_histogram(np.zeros(0)))
    for gap_chunk, advantage_chunk, mask_chunk in _chunks(gaps, known or [0.0] * len(gaps), masks):
        histogram += gap_histogram(gap_chunk[mask_chunk].numpy())
        for total in totals.values():
            total.add(gap_chunk, advantage_chunk, mask_chunk)

    figures = gap_statistics(
        torch.from_numpy(np.concatenate(gaps)),
        [len(gap) for gap in gaps],
        known or None,
        mask=torch.from_numpy(np.concatenate(masks)),
        tail_threshold=tail_threshold,
    )
    corrections = {name: total.figures(figures["tokens"]) for name, total in totals.items()}
    return {
        "responses": len(gaps),
        **figures,
        "histogram": histogram.tolist(),
        "corrections": corrections,
    }


class _Totals:
    """Sums over one correction's token weights."""

    def __init__(self, options: LossOptions) -> None:
        self._options = options
        self._sum = self._squares = self._largest = self._kept = 0.0
        self._gated = self._repaired = self._segments = 0.0

    def add(self, gap: Tensor, advantages: Tensor, mask: Tensor) -> None:
        # A correction sees only the difference of the two sides, so the gap can stand for one.
        inputs = (gap, torch.zeros_like(gap), advantages, mask)
        weights = token_weights(*inputs, self._options)
        self._sum += weights.sum().item()
        self._squares += weights.square().sum().item()
        self._largest = max(self._largest, weights.max().item())
        self._kept += weights.count_nonzero().item()
        if self._options.correction == "triage":
            result = policy_loss(gap, *inputs, options=self._options)
            self._gated += result.gated_tokens.item()
            self._repaired += result.repaired_segments.item()
            self._segments += loss_normalizers(*inputs)[2].item()

    def figures(self, num_tokens: float) -> dict[str, float]:
        return {
            "mean_weight": self._sum / num_tokens,
            "max_weight": self._largest,
            "dropped_share": 1 - self._kept / num_tokens,
            "effective_share": self._sum**2 / (self._squares or 1) / num_tokens,
            "gated_share": self._gated / num_tokens,
            "repaired_share": self._repaired / (self._segments or 1),
        }


def _chunks(
    gaps: list[np.ndarray], advantages: list[float], masks: list[np.ndarray]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Padded batches, of like lengths so that little of them is padding."""
    order = sorted(range(len(gaps)), key=lambda index: -len(gaps[index]))
    start = 0
    while start < len(order) and (width := len(gaps[order[start]])):
        rows = order[start : start + max(_CHUNK_TOKENS // width, 1)]
        start += len(rows)
        gap, mask = np.zeros((len(rows), width), np.float32), np.zeros((len(rows), width), bool)
        for row, index in enumerate(rows):
            gap[row, : len(gaps[index])] = gaps[index]
            mask[row, : len(gaps[index])] = masks[index]
        weights = torch.tensor([advantages[index] for index in rows])
        yield torch.from_numpy(gap), weights, torch.from_numpy(mask)
