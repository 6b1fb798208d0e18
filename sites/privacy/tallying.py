"""From a row for each case to the sums that may leave: with noise if there is any, and rounded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.fingerprints import derive_seed
from fedsim.privacy.curator import Curator, Floats, patient_means
from fedsim.privacy.rounding import rounded, rounding_variance
from fedsim.tasks.tallies import MERITS, Forms, Tables, Tallied

_FOR_THE_END, _BEFORE_THE_END = 0.7, 0.35


def share_of_stage(stage: int, stages: int) -> float:
    """Of what is left for a split. Some always stays, for when a site joins or withdraws.

    The stages before the last get equal parts, which together are `_BEFORE_THE_END` of it.
    """
    if stage >= stages:
        return _FOR_THE_END
    return 1 / ((stages - 1) / _BEFORE_THE_END - (stage - 1))


@dataclass(frozen=True)
class Tallier:
    curator: Curator
    floor: int
    secret: int | None
    """Without noise, what decides the rounding."""

    def sums(self, forms: Forms, tables: Tables, patients: NDArray[Any]) -> dict[str, Tallied]:
        """The curator's budget is divided among the `forms`."""
        weight, sums = sum(form.weight for form in forms.values()), {}
        for name, (shape, bound, own) in forms.items():
            rows = patient_means(tables[name], patients)
            total = self.curator.total(rows, shape, bound, own / weight)
            variance = self.curator.deviation(bound, own / weight) ** 2
            if name != MERITS:
                total, variance = (
                    self._rounded(name, total),
                    variance + rounding_variance(self.floor),
                )
            elif not variance and len(np.unique(patients)) < self.floor:
                total = np.zeros(shape)
            sums[name] = Tallied(total, variance)
        return sums

    def _rounded(self, name: str, counts: Floats) -> Floats:
        seed = None if self.secret is None else derive_seed(self.secret, name)
        return rounded(counts, self.floor, seed).astype(np.float64)
