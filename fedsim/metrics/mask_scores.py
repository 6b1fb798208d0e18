"""The scores of what one site counted in segmentation, or several together."""

from collections.abc import Sequence

import numpy as np

from fedsim.metrics import segmentation
from fedsim.metrics.intervals import (
    FEWEST_PATIENTS,
    Scores,
    Series,
    defined_mean,
    estimates,
    exact_interval,
    explained,
    ratio,
)
from fedsim.metrics.screening import Threshold
from fedsim.protocol import RESAMPLES, MaskCounts

_REASONS = {
    "dice": "No test case has a structure to find.",
    "false_alarm_rate": "No test case lacks a structure.",
}


class MaskScores:
    def __init__(self, parts: Sequence[MaskCounts]) -> None:
        self.cases = sum(part.cases for part in parts)
        self.patients = sum(part.patients for part in parts)
        self._table = segmentation.pooled(part.structures for part in parts)
        sums = np.zeros((2, len(self._table), 1 + RESAMPLES))
        for index, (name, overlap) in enumerate(self._table.items()):
            sums[:, index, 0] = overlap.dice, overlap.present
            for draws in (part.draws[name] for part in parts if name in part.draws):
                sums[:, index, 1:] += np.array([draws.dice, draws.present])
        self._dice = ratio(*sums)

    def series(self) -> dict[str, Series]:
        return {"dice": defined_mean(self._dice)}

    def overall(self) -> Scores:
        structures = {
            name: self._scores(dice, {name: overlap})
            | {"present": overlap.present, "absent": overlap.absent}
            for (name, overlap), dice in zip(self._table.items(), self._dice, strict=True)
        }
        scores = self._scores(self.series()["dice"], self._table)
        return {"n": self.cases, "patients": self.patients, **scores, "structures": structures}

    def details(self, threshold: Threshold | None = None) -> Scores:
        return {}

    def _scores(self, dice: Series, table: segmentation.Overlaps) -> Scores:
        present = max((overlap.present for overlap in table.values()), default=0)
        absent = max((overlap.absent for overlap in table.values()), default=0)
        scores = estimates({"dice": (dice, self._as_patients(present))}, self.patients)
        scores["false_alarm_rate"] = rate = segmentation.false_alarm_rate(table)
        scores["intervals"]["false_alarm_rate"] = (
            exact_interval(rate, self._as_patients(absent))
            if rate is not None and self.patients >= FEWEST_PATIENTS
            else None
        )
        return explained(scores, _REASONS)

    def _as_patients(self, cases: int) -> float:
        return max(cases * self.patients / max(self.cases, 1), 1)
