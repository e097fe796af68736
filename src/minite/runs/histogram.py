"""The gap's histogram. Its bins are part of the run folder's format."""

import numpy as np

# Two bins to a decade, from 1e-4 to 10, on each side of one that holds exact zeros.
SIZE_EDGES = 10.0 ** np.arange(-4, 1.1, 0.5)
ZERO_BIN = len(SIZE_EDGES) + 1


def gap_histogram(gaps: np.ndarray) -> list[int]:
    """Counts from the most negative bin to the most positive."""
    gaps = gaps[~np.isnan(gaps)]
    distance = np.searchsorted(SIZE_EDGES, np.abs(gaps), side="right") + 1
    bins = ZERO_BIN + distance * np.sign(gaps).astype(np.int64)
    return np.bincount(bins, minlength=2 * ZERO_BIN + 1).tolist()
