"""The one mechanism: a sum over patients, each cut down to a bound, with Gaussian noise."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

Floats = NDArray[np.float64]

_STEPS_IN_A_DEVIATION = 1024
_SLACK = 1e-9


class Curator:
    """Gives sums until `cost` is used up. With None for a cost it adds no noise."""

    def __init__(self, cost: float | None) -> None:
        self._cost, self._used = cost, 0.0

    @property
    def spent(self) -> float:
        return (self._cost or 0.0) * min(self._used, 1.0)

    def deviation(self, bound: float, share: float) -> float:
        """Of the noise in each number of a `total`."""
        return 0.0 if self._cost is None else bound / math.sqrt(self._cost * share)

    def total(
        self, patients: Iterable[ArrayLike], shape: tuple[int, ...], bound: float, share: float
    ) -> Floats:
        """For a `share` of the cost. Each patient gives one array, whose length is cut to `bound`.

        One that is not finite counts as 0, since an error would tell of that patient.
        """
        self._use(share)
        total = np.zeros(shape)
        for values in patients:
            own = np.asarray(values, np.float64).reshape(shape)
            with np.errstate(over="ignore"):
                length = float(np.linalg.norm(own.ravel()))
            if math.isfinite(length):
                total += own * (bound / max(length, bound))
        if not (deviation := self.deviation(bound, share)):
            return total
        # The last bits of a float could give away the value under the noise (Mironov, 2012).
        step = deviation / _STEPS_IN_A_DEVIATION
        return np.round((total + deviation * gaussian(shape)) / step) * step

    def for_lots(self, share: float) -> Callable[[], "Curator"]:
        """Pays once for any number of curators, no two of which may see the same patient."""
        self._use(share)
        return lambda: Curator(self._cost and self._cost * share)

    def _use(self, share: float) -> None:
        if not 0 < share <= 1 + _SLACK - self._used:
            raise ValueError(f"a share of {share} is more than is left of this release's budget")
        self._used += share


def uniform(shape: tuple[int, ...]) -> Floats:
    """Between 0 and 1, from the operating system. No seed can repeat them."""
    bits = np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64) >> np.uint64(12)
    return ((bits + 0.5) / 2.0**52).reshape(shape)


def gaussian(shape: tuple[int, ...]) -> Floats:
    return np.asarray(ndtri(uniform(shape)))


def by_patient(patients: NDArray[Any]) -> list[NDArray[np.intp]]:
    """The places of each patient's cases, from each case's patient."""
    order = np.argsort(patients, kind="stable")
    starts = np.unique(patients[order], return_index=True)[1]
    return np.split(order, starts[1:]) if len(order) else []


def patient_means(values: NDArray[Any], patients: NDArray[Any]) -> Iterator[Floats]:
    """Of `values` [cases, ...], so that a patient counts once however many images they have."""
    return (values[places].mean(0) for places in by_patient(patients))
