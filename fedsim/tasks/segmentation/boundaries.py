"""How far an answered outline lies from the true one, in millimetres."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedsim.protocol import Boundary

_PERCENTILE = 95


def hd95(truth: NDArray[np.bool_], answer: NDArray[np.bool_], spacing: Sequence[float]) -> float:
    """The 95th-percentile Hausdorff distance; NaN if either mask is empty.

    From each border pixel of one mask it measures to the nearest of the other, and takes the larger
    of the two directions' percentiles.
    """
    from scipy.ndimage import binary_erosion, find_objects
    from scipy.spatial import KDTree

    if not (truth.any() and answer.any()):
        return math.nan
    (box,) = find_objects((truth | answer).astype(np.uint8))
    ours, theirs = (
        np.argwhere(mask & ~binary_erosion(mask)) * np.array(spacing)
        for mask in (truth[box], answer[box])
    )
    both = (KDTree(a).query(b)[0] for a, b in ((ours, theirs), (theirs, ours)))
    return max(float(np.percentile(distances, _PERCENTILE)) for distances in both)


def summed(distances: NDArray[np.float64]) -> Boundary:
    """Of one structure's `hd95` in each case."""
    known = distances[~np.isnan(distances)]
    return Boundary(cases=len(known), millimetres=float(known.sum()))


def mean(parts: Sequence[Boundary]) -> float | None:
    cases = sum(part.cases for part in parts)
    return sum(part.millimetres for part in parts) / cases if cases else None
