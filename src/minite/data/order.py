"""The order in which a run meets its examples."""

from functools import lru_cache

import numpy as np


def example_at(position: int, num_examples: int, seed: int, shuffle: bool) -> int:
    """The example at a position of the endless stream of epochs.

    It depends on nothing else, so a resumed run needs no saved state to go on in the same order.
    """
    epoch, offset = divmod(position, num_examples)
    return int(_permutation(num_examples, seed, epoch)[offset]) if shuffle else offset


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState is the one generator whose stream NumPy promises never to change.
    return np.random.RandomState([seed, epoch]).permutation(size)
