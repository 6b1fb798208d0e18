"""Counts in multiples of the floor, so that none describes fewer patients.

A count is rounded up or down by chance, and is right on average. To leave the small ones out would
hide just the few missed cancers that a reader looks for.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def rounded(counts: ArrayLike, floor: int, seed: int | None = None) -> NDArray[np.int64]:
    """Under one secret `seed` a count is always rounded the same way, so repeats tell no more."""
    steps = np.round(np.asarray(counts, np.float64) / floor, 9)
    chance = np.random.default_rng(seed).random(steps.shape)
    return np.asarray(np.floor(steps + chance), np.int64) * floor


def rounding_variance(floor: int) -> float:
    return floor**2 / 6
