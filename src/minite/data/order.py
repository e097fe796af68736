"""The order in which a run meets its examples."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np

from minite.data.examples import Example, by_source


def example_at(position: int, num_examples: int, seed: int, shuffle: bool, source: int = 0) -> int:
    """The example at a position of the endless stream of epochs.

    It depends on nothing else, so a resumed run needs no saved state to go on in the same order.
    """
    epoch, offset = divmod(position, num_examples)
    return int(_permutation(num_examples, seed, epoch, source)[offset]) if shuffle else offset


class Order:
    """Sources with weights take turns in that proportion, and each has epochs of its own.

    Without weights, all examples make one epoch.
    """

    def __init__(self, examples: Sequence[Example], seed: int, shuffle: bool) -> None:
        self._seed, self._shuffle = seed, shuffle
        weighted = [(len(part), s.weight) for s, part in by_source(examples) if s.weight]
        self._sizes = [size for size, _ in weighted] or [len(examples)]
        weights = [Fraction(weight) for _, weight in weighted] or [Fraction(1)]
        self._shares = [weight / sum(weights[index:]) for index, weight in enumerate(weights)]

    def at(self, position: int) -> int:
        """Each source takes its share of the positions that the sources before it have left."""
        for source, share in enumerate(self._shares):  # noqa: B007
            taken = math.floor(position * share + Fraction(1, 2))
            if math.floor((position + 1) * share + Fraction(1, 2)) > taken:
                break
            position -= taken
        index = example_at(taken, self._sizes[source], self._seed, self._shuffle, source)
        return sum(self._sizes[:source]) + index


@lru_cache(maxsize=64)
def _permutation(size: int, seed: int, epoch: int, source: int) -> np.ndarray:
    # RandomState is the one generator whose stream NumPy promises never to change.
    return np.random.RandomState([seed, epoch, source] if source else [seed, epoch]).permutation(
        size
    )
