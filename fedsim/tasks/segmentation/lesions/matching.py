"""Lesions found, missed and falsely drawn. A lesion is one connected piece of a structure."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.protocol import Lesions, Overlap

LEAST_OVERLAP = 0.1
"""Of a true and a drawn piece, as a share of their union, for them to be paired."""


def matched(truth: NDArray[np.bool_], answer: NDArray[np.bool_]) -> tuple[int, int, int]:
    """The lesions found, missed and false. Pixels that touch at a corner are of one piece.

    A piece has at most one partner, so an outline around several lesions finds one at best.
    """
    from scipy.ndimage import find_objects, label
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_bipartite_matching

    if not (boxes := find_objects((truth | answer).view(np.uint8))):
        return 0, 0, 0
    around = np.ones((3,) * truth.ndim)
    (true, lesions), (drawn, pieces) = (label(mask[boxes[0]], around) for mask in (truth, answer))
    both = (true > 0) & (drawn > 0)
    pairs, shared = np.unique(true[both] * np.int64(pieces + 1) + drawn[both], return_counts=True)
    rows, columns = np.divmod(pairs, pieces + 1)
    union = np.bincount(true.ravel())[rows] + np.bincount(drawn.ravel())[columns] - shared
    fit = shared / union >= LEAST_OVERLAP
    graph = csr_array((shared[fit], (rows[fit], columns[fit])), (lesions + 1, pieces + 1))
    found = int((maximum_bipartite_matching(graph) >= 0).sum())
    return found, lesions - found, pieces - found


def summed(cases: NDArray[np.int64], patients: NDArray[Any]) -> Lesions:
    """Of one structure's `matched` [n, 3]."""
    found, missed, false = cases.sum(0).tolist()
    each = np.bincount(np.unique(patients, return_inverse=True)[1], cases[:, :2].sum(1))
    return Lesions(
        found=found,
        missed=missed,
        with_false=int((cases[:, 2] > 0).sum()),
        false=false,
        squares=int((each**2).sum()),
    )


def is_possible(own: Lesions, overlap: Overlap) -> bool:
    """Whether exact counts can have come from the cases of that `overlap`."""
    lesions, cases = own.found + own.missed, overlap.present + overlap.absent
    return (
        own.false is not None
        and own.squares is not None
        and overlap.present <= lesions <= own.squares <= lesions**2
        and bool(lesions) == bool(overlap.present)
        and overlap.false_alarms <= own.with_false <= min(cases, own.false)
        and bool(own.false) == bool(own.with_false)
    )
