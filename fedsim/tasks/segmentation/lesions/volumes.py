"""A structure's true and drawn volume, in millilitres."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.protocol import Overlap, Volumes

_ROUNDING = 1e-9


def millilitres(mask: NDArray[np.bool_], spacing: Sequence[float] | None) -> float:
    """NaN unless the mask is 3D, and the millimetres along its axes are known."""
    if not spacing or len(spacing) != 3:
        return math.nan
    return np.count_nonzero(mask) * math.prod(spacing) / 1000


def summed(cases: NDArray[np.float64], patients: NDArray[Any], floor: int) -> Volumes | None:
    """Of one structure's true and drawn `millilitres` [n, 2], in the cases that have it.

    None if those are of fewer patients than the `floor`.
    """
    has = cases[:, 0] > 0
    if (measured := len(np.unique(patients[has]))) < max(floor, 1):
        return None
    true, drawn = cases[has].T
    return Volumes(
        cases=len(true),
        patients=measured,
        true=float(true.sum()),
        drawn=float(drawn.sum()),
        error=float(np.abs(true - drawn).sum()),
    )


def is_possible(own: Volumes, overlap: Overlap) -> bool:
    both = own.true + own.drawn
    return (
        0 < own.patients <= own.cases <= overlap.present
        and abs(own.true - own.drawn) - _ROUNDING * both <= own.error <= (1 + _ROUNDING) * both
    )
