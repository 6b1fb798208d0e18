"""The scores of what one site counted in segmentation, or several together."""

from collections.abc import Collection, Sequence
from statistics import fmean

import numpy as np

from fedsim.metrics.intervals import (
    NOT_SENT,
    UNDEFINED,
    Estimate,
    Scores,
    bounded_interval,
    exact,
    exact_interval,
    reported,
)
from fedsim.metrics.shares import Shares
from fedsim.protocol import RESAMPLES, Healthy, MaskCounts, PatientOverlap
from fedsim.tasks.scores import TaskScores
from fedsim.tasks.segmentation import boundaries, overlaps
from fedsim.tasks.segmentation.lesions.scores import of_structure

_REASONS = {
    "dice": "No test case has a structure to find.",
    "false_alarm_rate": "No test case lacks a structure.",
    "hd95_mm": "No test case has a known spacing, a true outline and one of the model's.",
}
_OF_PATIENTS = {
    "dice": "Nobody counted here has it.",
    "false_alarm_rate": "Nobody counted here is without it.",
}


class MaskScores(TaskScores):
    def __init__(self, parts: Sequence[MaskCounts], unit: str = "patients") -> None:
        super().__init__(parts, unit)
        self._table = overlaps.pooled(part.structures for part in parts)
        names = list(self._table)
        self._boundaries = {
            name: [part.boundaries[name] for part in parts if name in part.boundaries]
            for name in names
        }
        self._healthy = [_healthy(part) for part in parts]
        dice, present = sums = np.zeros((2, len(parts), len(names), 1 + RESAMPLES))
        for own, part in zip(sums.swapaxes(0, 1), parts, strict=True):
            for name, overlap in part.structures.items():
                own[:, names.index(name), 0] = overlap.dice, overlap.present
            for name, draws in part.draws.items():
                own[:, names.index(name), 1:] = draws.dice, draws.present
        self._dice = Shares(names, dice, present, parts, False, graded=True, noise=self._noise())

    def by_class(self) -> Shares:
        return self._dice.defined()

    def means(self) -> dict[str, Shares]:
        return {"dice": self.by_class()}

    def overall(self) -> Scores:
        each = self._dice.each()
        structures = {
            name: self._with_lesions(name, self._scores(each[name], {name: overlap}))
            | {"present": overlap.present, "absent": overlap.absent}
            | {"hd95_cases": sum(part.cases for part in self._boundaries[name])}
            for name, overlap in self._table.items()
        }
        scores = self._scores(self.by_class().mean(), self._table)
        return self._sizes() | scores | self._of_the_healthy() | {"structures": structures}

    def _scored(self, part: MaskCounts) -> Collection[str]:
        return part.structures.keys()

    def _of_patients(self, told: Sequence[PatientOverlap]) -> Scores:
        present, absent, alarms, total, squares = (
            sum(getattr(each, key) for each in told)
            for key in ("present", "absent", "false_alarms", "dice", "squares")
        )
        dice = UNDEFINED
        if present:
            mean = total / present
            variance = max(squares / present - mean**2, 0) / present
            dice = Estimate(mean, bounded_interval(mean, variance, present))
        estimates = {"dice": dice, "false_alarm_rate": exact(alarms, absent)}
        sizes = {"present": present, "absent": absent}
        return sizes | reported(estimates, _OF_PATIENTS, present + absent, self.unit)

    def _with_lesions(self, name: str, row: Scores) -> Scores:
        parts = [part for part in self._parts if part.cases and name in part.structures]
        more = of_structure(name, parts, self.patients, self.unit)
        return row | more | {key: row[key] | more[key] for key in ("intervals", "undefined")}

    def _of_the_healthy(self) -> Scores:
        if len(known := [each for each in self._healthy if each]) < len(self._healthy):
            return {"healthy": None, "healthy_with_mask": None}
        cases, marked = sum(each.cases for each in known), sum(each.with_mask for each in known)
        return {"healthy": cases, "healthy_with_mask": marked / cases if cases else None}

    def _scores(self, dice: Estimate, table: overlaps.Overlaps) -> Scores:
        alarms = Estimate(overlaps.false_alarm_rate(table), None)
        if alarms.value is not None and self._noises:
            lacking = max(overlap.absent for overlap in table.values())
            alarms = exact(alarms.value * lacking, lacking, self._noise())
        elif alarms.value is not None:
            # No draw counts these, so they are taken to be as bunched as the most bunched cases.
            bunch = max(self.cases / self.patients, *(self._dice.totals / self._dice.patients))
            patients = max(overlap.absent for overlap in table.values()) / float(bunch)
            alarms = alarms._replace(interval=exact_interval(alarms.value, max(patients, 1)))
        each = (boundaries.mean(self._boundaries[name]) for name in table)
        lengths = [length for length in each if length is not None]
        distance = Estimate(fmean(lengths) if lengths else None, None)
        estimates = {"dice": dice, "false_alarm_rate": alarms, "hd95_mm": distance}
        return self._reported(estimates, _REASONS | ({"hd95_mm": NOT_SENT} if self._noises else {}))


def _healthy(counts: MaskCounts) -> Healthy | None:
    """Counts that were stored without them still tell, if there is only one structure."""
    if counts.healthy or len(counts.structures) != 1:
        return counts.healthy
    (only,) = counts.structures.values()
    return Healthy(cases=only.absent, with_mask=only.false_alarms)
