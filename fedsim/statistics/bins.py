"""Merge a histogram's neighbouring bins, so that none describes fewer patients than a floor.

`bins` [n] has each case's bin, and `patients` [n] numbers its patient.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bins = NDArray[np.int64]


def merged(bins: Bins, patients: NDArray[Any], floor: int) -> list[NDArray[np.intp]]:
    """The cases of each merged bin, from the lowest up. What is left over joins the highest.

    If there are fewer patients than `floor` in all, they make one bin.
    """
    order = np.argsort(bins, kind="stable")
    ends = [*(np.flatnonzero(np.diff(bins[order])) + 1).tolist(), len(order)]
    owners, seen, cuts = patients[order].tolist(), set(), []
    for start, end in zip([0, *ends], ends, strict=False):
        seen.update(owners[start:end])
        if len(seen) >= floor:
            cuts.append(end)
            seen.clear()
    return np.split(order, cuts[:-1]) if len(order) else []


def lowered(bins: Bins, patients: NDArray[Any], floor: int) -> Bins:
    """Each case in the lowest of the bins that its own is merged with. No quantile rises."""
    moved = bins.copy()
    for members in merged(bins, patients, floor):
        moved[members] = bins[members].min()
    return moved


def raised(bins: Bins, patients: NDArray[Any], floor: int) -> Bins:
    """As `lowered`, from the top. No quantile falls."""
    return -lowered(-bins, patients, floor)
