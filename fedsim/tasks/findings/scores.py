"""The scores of what one site counted of several findings, or several sites together.

Cases are ranked only against those of their own site, so that no score gains from knowing which
findings a site often has.
"""

from collections.abc import Collection, Sequence

import numpy as np

from fedsim.metrics.intervals import (
    FEWEST_OF_A_CLASS,
    NOT_SENT,
    UNDEFINED,
    Estimate,
    Scores,
    exact_interval,
    mean_of,
)
from fedsim.metrics.shares import Floats, Shares
from fedsim.protocol import RESAMPLES, Finding, FindingCounts, Flagged
from fedsim.tasks.classification.scores import rates_of_patients
from fedsim.tasks.scores import TaskScores

AUROC, BALANCED, PRECISION = "finding_auroc", "finding_balanced", "average_precision"
STEPS = (0.0, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95)
"""The lowest probability in each bin of a tally. They are few, since each gets noise of its own."""
_FEWEST_MISPLACED = 0.25
"""In cases. A ranking that is nearly faultless shows no spread, so the interval of a change in it
must allow for an unseen patient at the wrong end."""

_UNRANKED = "It takes enough test cases with and without this finding at one site."
_OF_A_FINDING = {
    "sensitivity": "No test case has this finding.",
    "specificity": "No test case is known to lack this finding.",
    "ppv": "The model never reported this finding.",
    AUROC: _UNRANKED,
    PRECISION: _UNRANKED,
}


class FindingScores(TaskScores):
    _parts: Sequence[FindingCounts]

    def __init__(self, parts: Sequence[FindingCounts], unit: str = "patients") -> None:
        super().__init__(parts, unit)
        self._names = names = sorted({name for part in parts for name in part.findings})
        sums = np.zeros((6, len(parts), len(names), 1 + RESAMPLES))
        patients = np.zeros((len(names), 2))
        for own, part in zip(sums.swapaxes(0, 1), parts, strict=True):
            for name, finding in part.findings.items():
                own[:, names.index(name)] = _series(finding)
                patients[names.index(name)] += finding.patients if finding.auroc is not None else 0
        self._found, self._missed, self._alarms, self._cleared, ordered, rarer = sums
        noise = len(STEPS) * self._noise()
        graded = bool((rarer - ordered)[..., 0].sum() >= _FEWEST_MISPLACED)
        self._areas = Shares(names, ordered, rarer, parts, False, graded=graded, noise=noise)
        fewest = zip(names, patients.min(1), strict=True)
        self._judged = [name for name, n in fewest if n >= FEWEST_OF_A_CLASS]

    def by_class(self) -> Shares:
        return self._areas.defined()

    def counted(self) -> Shares:
        return self._areas.only(self._judged)

    def means(self) -> dict[str, Shares]:
        return {AUROC: self.counted(), BALANCED: self._sides(self._judged)}

    def of_a_patient(self) -> float | None:
        return self._sides(self._names).value()

    def overall(self) -> Scores:
        rows = self._rows()
        estimates = {name: shares.mean() for name, shares in self.means().items()}
        estimates[PRECISION] = mean_of([*map(self._precision, self._judged)], len(self._judged))
        reason = (
            f"Too small to judge: that takes a finding that {FEWEST_OF_A_CLASS} test {self.unit} "
            f"have, and {FEWEST_OF_A_CLASS} lack."
        )
        reasons = dict.fromkeys(estimates, reason if self.cases else "There is no test case.")
        reasons |= {PRECISION: NOT_SENT} if self._noises else {}
        found = {"findings": rows, "findings_judged": self._judged}
        return self._sizes() | self._reported(estimates, reasons) | found

    def _scored(self, part: FindingCounts) -> Collection[str]:
        return part.findings.keys()

    def _of_patients(self, told: Sequence[Flagged]) -> Scores:
        return rates_of_patients(told, self.unit)

    def _rows(self) -> dict[str, Scores]:
        found, missed, alarms, cleared = self._found, self._missed, self._alarms, self._cleared
        estimates = {
            AUROC: self._areas.each(),
            PRECISION: {name: self._precision(name) for name in self._names},
            "sensitivity": self._shares(self._names, found, missed).each(),
            "specificity": self._shares(self._names, cleared, alarms).each(),
            "ppv": self._shares(self._names, found, alarms).each(),
        }
        cells = {
            "present": found + missed,
            "absent": alarms + cleared,
            "true_positives": found,
            "false_negatives": missed,
            "false_positives": alarms,
            "true_negatives": cleared,
        }
        reasons = _OF_A_FINDING | ({PRECISION: NOT_SENT} if self._noises else {})
        return {
            name: {key: int(sums[:, index, 0].sum()) for key, sums in cells.items()}
            | self._reported({key: each[name] for key, each in estimates.items()}, reasons)
            for index, name in enumerate(self._names)
        }

    def _precision(self, name: str) -> Estimate:
        """Each site's, weighted by its cases with the finding.

        The interval is that of a share of the patients with it (Boyd and others, 2013).
        """
        own = (part.findings[name] for part in self._parts if name in part.findings)
        ranked = [each for each in own if each.average_precision is not None]
        if not ranked:
            return UNDEFINED
        cases = np.array([each.found + each.missed for each in ranked])
        value = float(np.average([each.average_precision or 0 for each in ranked], weights=cases))
        patients = cases.sum() ** 2 / (cases**2 / [each.patients[1] for each in ranked]).sum()
        return Estimate(value, exact_interval(value, patients))

    def _sides(self, names: Collection[str]) -> Shares:
        """The sensitivity and the specificity of each."""
        both = [f"{side} {name}" for side in ("with", "without") for name in self._names]
        right = np.concatenate([self._found, self._cleared], axis=1)
        wrong = np.concatenate([self._missed, self._alarms], axis=1)
        wanted = {key for key in both if key.partition(" ")[2] in names}
        return self._shares(both, right, wrong).only(wanted).defined()

    def _shares(self, names: Sequence[str], right: Floats, wrong: Floats) -> Shares:
        noise = len(STEPS) / 2 * self._noise()
        return Shares(names, right, right + wrong, self._parts, noise=noise)


def _series(finding: Finding) -> Floats:
    """Its four counts, and the two sums whose ratio is its AUROC."""
    sums, draws = np.zeros((6, 1 + RESAMPLES)), finding.draws
    for row, key in zip(sums, Flagged.model_fields, strict=False):
        row[0], row[1:] = getattr(finding, key), getattr(draws, key, 0)
    if finding.auroc is not None:
        has, lacks = sums[0] + sums[1], sums[2] + sums[3]
        sums[5] = has if has[0] <= lacks[0] else lacks
        sums[4, 0], sums[4, 1:] = finding.auroc * sums[5, 0], (draws and draws.ordered) or 0
    return sums
