"""A site's training patients as a private method sees them: only through sums with noise."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.backbone import Cases, Frozen
from fedsim.privacy.curator import Curator, Floats, by_patient, uniform

PartT = TypeVar("PartT")
OtherT = TypeVar("OtherT")
Labelled = tuple[Frozen, Tensor]
"""Some of one patient's cases, with their labels or masks."""

_AT_ONCE = 16
_FETCHED_NUMBERS = 2**23
"""So many come from the device together, since the host waits for each fetch."""


@dataclass(frozen=True)
class Patients(Generic[PartT]):
    """A patient's cases come in parts, each with its share of them.

    The functions that are given a part must depend on nothing else of the site's data.
    """

    _each: Sequence[Callable[[], Iterable[tuple[PartT, float]]]]
    _curator: Curator

    def deviation(self, bound: float, share: float) -> float:
        return self._curator.deviation(bound, share)

    def total(
        self, of: Callable[[PartT], Tensor], shape: tuple[int, ...], bound: float, share: float
    ) -> Tensor:
        """As `Curator.total`, on the CPU. `of` gives the mean over a part's cases."""

        def means() -> Iterator[Floats]:
            at_once = max(1, _FETCHED_NUMBERS // math.prod(shape))
            for start in range(0, len(self._each), at_once):
                group = self._each[start : start + at_once]
                found = [[(of(part), w) for part, w in patient()] for patient in group]
                fetched = torch.stack([value for parts in found for value, _ in parts]).cpu()
                rows = iter(fetched.numpy())
                for parts in found:
                    yield np.asarray(sum(w * next(rows).astype(np.float64) for _, w in parts))

        return torch.tensor(self._curator.total(means(), shape, bound, share)).float()

    def mapped(self, change: Callable[[PartT], OtherT], *, keep: bool) -> "Patients[OtherT]":
        """`keep` works each part out once, and holds it in memory."""

        def changed(patient: Callable[[], Iterable[tuple[PartT, float]]]) -> Any:
            return ((change(part), weight) for part, weight in patient())

        each = [partial(list, [*changed(p)]) if keep else partial(changed, p) for p in self._each]
        return Patients(each, self._curator)

    def lots(self, count: int, share: float) -> Iterator["Patients[PartT]"]:
        """Each patient falls into one, by chance alone. So each lot may spend the whole `share`."""
        curator = self._curator.for_lots(share)
        drawn = (uniform((len(self._each),)) * count).astype(int)
        for lot in range(count):
            yield Patients([*compress(self._each, drawn == lot)], curator())


def patients_of(cases: Cases, owners: NDArray[Any], curator: Curator) -> Patients[Labelled]:
    """`owners` names each case's patient."""

    def parts(places: NDArray[np.intp]) -> Iterator[tuple[Labelled, float]]:
        for part in cases.subset(torch.from_numpy(places)).batches(_AT_ONCE):
            yield part, len(part[1]) / len(places)

    return Patients([partial(parts, places) for places in by_patient(owners)], curator)
