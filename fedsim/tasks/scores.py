"""What the scores of every task have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from fedsim.metrics.changes import between
from fedsim.metrics.intervals import Estimate, Scores, reported
from fedsim.metrics.screening import Threshold
from fedsim.metrics.shares import Shares
from fedsim.protocol import Holdings

_UNCOUNTED = "This run is from before the hospitals counted their results by patient."
_TALLIED = "The hospitals counted only by patient, so every score of this run is already so."


def reaches(floor: int, *groups: int) -> bool:
    """Whether each of these groups of patients is empty or large enough to tell of."""
    return not any(0 < patients < floor for patients in groups)


class TaskScores(ABC):
    """Of the `Counts` of one site or several. `unit` says what their patients truly are."""

    def __init__(self, parts: Sequence[Any], unit: str = "patients") -> None:
        self.cases: int = sum(part.cases for part in parts)
        self.patients: int = sum(part.patients for part in parts)
        self._parts = parts
        self.unit, self._noises = unit, [part.noise for part in parts if part.noise]

    @abstractmethod
    def by_class(self) -> Shares:
        """Each class's sensitivity, or each structure's Dice."""

    @abstractmethod
    def means(self) -> dict[str, Shares]:
        """The overall scores whose changes can be tested. Each is the mean of its shares."""

    @abstractmethod
    def overall(self) -> Scores: ...

    def details(self, threshold: Threshold | None = None) -> Scores:
        """`threshold` is for runs that name positive classes."""
        return {}

    def by_patient(self) -> Scores:
        """A row for each class, of the sites that told of it. The others are `withheld`."""
        tested = [part for part in self._parts if part.cases]
        if self._noises or any(part.by_patient is None for part in tested):
            return {"rows": None, "undefined": {"rows": _TALLIED if self._noises else _UNCOUNTED}}
        rows = {}
        for name in sorted({name for part in tested for name in self._scored(part)}):
            told = [part.by_patient[name] for part in tested if name in part.by_patient]
            scoring = sum(name in self._scored(part) for part in tested)
            rows[name] = self._of_patients(told) | {"withheld": scoring - len(told)}
        return {"rows": rows, "undefined": {}}

    def risks(
        self,
        sites: Sequence[Holdings],
        leanings: Mapping[str, Mapping[str, float]],
        positive: Collection[str],
        threshold: Threshold | None,
    ) -> Scores | None:
        """Calibration and net benefit, where a task has probabilities. `sites` are its parts'."""
        return None

    @abstractmethod
    def _scored(self, part: Any) -> Collection[str]:
        """The classes that a site's counts are about."""

    @abstractmethod
    def _of_patients(self, told: Sequence[Any]) -> Scores:
        """From each site's entry for one class in its `by_patient`."""

    def at_a_stage(self, threshold: Threshold | None) -> Scores:
        """Those of the details that a report keeps of every stage."""
        return {}

    def screening(self, threshold: Threshold) -> Scores | None:
        return None

    def counted(self) -> Shares:
        """Those of `by_class` that make up a site's score. Several parts are that site's folds."""
        return self.by_class()

    def of_one_site(self) -> dict[str, Estimate]:
        """The scores that are averaged over sites. Several parts are one site's folds."""
        return {name: shares.mean() for name, shares in self.means().items()}

    def too_few(self) -> dict[str, int] | None:
        """The patients of each class that `counted` has too few of. None if that is not known."""
        return {}

    def changes(self, before: Self, *, paired: bool) -> Scores:
        """In each score that can be tested, at the same sites."""
        earlier = before.means()
        return {
            name: between(earlier[name], now, paired=paired)[1]
            for name, now in self.means().items()
        }

    def class_changes(self, before: "TaskScores", *, paired: bool) -> Scores:
        """Of `by_class`, on the same test cases."""
        return between(before.by_class(), self.by_class(), paired=paired)[0]

    def of_a_patient(self) -> float | None:
        """The task's score of that name, or its main one, however few the cases."""
        return next(iter(self.means().values())).value()

    def values(self) -> dict[str, float | None]:
        return {name: shares.value() for name, shares in self.means().items()}

    def _noise(self, table: str = "outcomes") -> float:
        """The variance of a sum over the parts of one count in this table of their tallies."""
        return float(sum(noise.get(table, 0.0) for noise in self._noises))

    def _sizes(self) -> Scores:
        patients = self.patients if self.unit == "patients" else None
        return {"n": self.cases, "patients": patients, "units": self.patients, "unit": self.unit}

    def _reported(self, estimates: Mapping[str, Estimate], reasons: Mapping[str, str]) -> Scores:
        return reported(estimates, reasons, self.patients, self.unit)
