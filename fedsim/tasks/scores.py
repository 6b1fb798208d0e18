"""What the scores of every task have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from fedsim.metrics.intervals import Estimate, Scores, reported
from fedsim.metrics.screening import Threshold
from fedsim.metrics.shares import Shares
from fedsim.protocol import Counts


class TaskScores(ABC):
    """Of what one site counted, or several together. `unit` says what their patients truly are."""

    def __init__(self, parts: Sequence[Counts], unit: str) -> None:
        self.cases = sum(part.cases for part in parts)
        self.patients = sum(part.patients for part in parts)
        self.unit = unit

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

    def values(self) -> dict[str, float | None]:
        return {name: shares.value() for name, shares in self.means().items()}

    def _sizes(self) -> Scores:
        patients = self.patients if self.unit == "patients" else None
        return {"n": self.cases, "patients": patients, "units": self.patients, "unit": self.unit}

    def _reported(self, estimates: Mapping[str, Estimate], reasons: Mapping[str, str]) -> Scores:
        return reported(estimates, reasons, self.patients, self.unit)
