"""A site's exact counts of its test cases, where a case has several findings or a grade."""

from typing import Annotated

from pydantic import Field

from fedsim.protocol.base import Count, Header, Name
from fedsim.protocol.scores import RESAMPLES, ClassCounts, Counts, Evaluation, Flagged, Tested

_EACH_DRAW = Field(min_length=RESAMPLES, max_length=RESAMPLES)
_Counts = Annotated[list[Count], _EACH_DRAW]


class FindingDraws(Header):
    found: _Counts
    missed: _Counts
    false_alarms: _Counts
    cleared: _Counts
    ordered: Annotated[list[float], _EACH_DRAW] | None
    """The AUROC times the cases on the rarer side, to first order."""


class Finding(Flagged):
    """Counts the cases in which it is known to be present or absent."""

    patients: tuple[Count, Count]
    """Those with a case that lacks it, and those with a case that has it."""
    auroc: float | None = Field(ge=0, le=1)
    average_precision: float | None = Field(ge=0, le=1)
    """Both are None if either side has fewer patients than the floor."""
    draws: FindingDraws | None = None


class FindingCounts(Counts):
    findings: dict[Name, Finding]
    by_patient: dict[Name, Flagged] | None = None
    """Under the same rules as that of `ClassCounts`."""


class FindingEvaluation(Tested, FindingCounts):
    subgroups: dict[Name, dict[Name, FindingCounts]] = {}


class GradeCounts(ClassCounts):
    grades: list[Name]
    """The run's, from the lowest up."""
    squares: _Counts | None = None
    """In each draw: the sum of the squared distances between grade and answer."""


class GradeEvaluation(Evaluation, GradeCounts):
    subgroups: dict[Name, dict[Name, GradeCounts]] = {}  # type: ignore[assignment]
