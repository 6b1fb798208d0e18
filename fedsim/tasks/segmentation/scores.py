"""The scores of what one site counted in segmentation, or several together."""

from collections.abc import Sequence

import numpy as np

from fedsim.metrics.intervals import Estimate, Scores, exact_interval
from fedsim.metrics.shares import Shares
from fedsim.protocol import RESAMPLES, MaskCounts
from fedsim.tasks.scores import TaskScores
from fedsim.tasks.segmentation import overlaps

_REASONS = {
    "dice": "No test case has a structure to find.",
    "false_alarm_rate": "No test case lacks a structure.",
}


class MaskScores(TaskScores):
    def __init__(self, parts: Sequence[MaskCounts], unit: str = "patients") -> None:
        super().__init__(parts, unit)
        self._table = overlaps.pooled(part.structures for part in parts)
        names = list(self._table)
        dice, present = sums = np.zeros((2, len(parts), len(names), 1 + RESAMPLES))
        for own, part in zip(sums.swapaxes(0, 1), parts, strict=True):
            for name, overlap in part.structures.items():
                own[:, names.index(name), 0] = overlap.dice, overlap.present
                own[:, names.index(name), 1:] = part.draws[name].dice, part.draws[name].present
        self._dice = Shares(names, dice, present, parts, binary=False, graded=True)

    def by_class(self) -> Shares:
        return self._dice.defined()

    def means(self) -> dict[str, Shares]:
        return {"dice": self.by_class()}

    def overall(self) -> Scores:
        each = self._dice.each()
        structures = {
            name: self._scores(each[name], {name: overlap})
            | {"present": overlap.present, "absent": overlap.absent}
            for name, overlap in self._table.items()
        }
        scores = self._scores(self.by_class().mean(), self._table)
        return self._sizes() | scores | {"structures": structures}

    def _scores(self, dice: Estimate, table: overlaps.Overlaps) -> Scores:
        alarms = Estimate(overlaps.false_alarm_rate(table), None)
        if alarms.value is not None:
            # No draw counts these, so they are taken to be as bunched as the most bunched cases.
            bunch = max(self.cases / self.patients, *(self._dice.totals / self._dice.patients))
            patients = max(overlap.absent for overlap in table.values()) / float(bunch)
            alarms = alarms._replace(interval=exact_interval(alarms.value, max(patients, 1)))
        return self._reported({"dice": dice, "false_alarm_rate": alarms}, _REASONS)
