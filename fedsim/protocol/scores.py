"""A site's exact sums and counts, of its validation and test cases."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fedsim.protocol.base import BINS, Count, Header, Name


class Validated(Header):
    """What a site's answer to `Calibrate` holds in every task."""

    strangeness: list[Count] = Field([], max_length=1024)
    """A histogram of how unfamiliar the cases look, where the method can tell."""


class CalibrationSums(Validated):
    """Validation sums: `cases` for each of the model's classes, the others candidates x classes."""

    cases: list[Count]
    correct: list[list[Count]]
    log_loss: list[list[Annotated[float, Field(ge=0)]]]
    leanings: list[list[Annotated[float, Field(gt=0, le=1)]]] = []
    """The mix of classes that each candidate's probabilities take for granted at this site."""

    @model_validator(mode="after")
    def _rectangular(self) -> Self:
        widths = {*map(len, self.correct), *map(len, self.log_loss), *map(len, self.leanings)}
        if len(self.correct) != len(self.log_loss) or widths != {len(self.cases)}:
            raise ValueError("its sums do not have one column for each class")
        if any(max(hits) > n for n, *hits in zip(self.cases, *self.correct, strict=True)):
            raise ValueError("it counts more right answers than cases")
        return self


class Overlap(Header):
    """One structure: the cases that have it with their summed Dice, and those that lack it."""

    present: Count
    dice: float = Field(ge=0)
    absent: Count
    false_alarms: Count

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.dice > self.present or self.false_alarms > self.absent:
            raise ValueError("it scores more than its cases can give")
        return self


class Boundary(Header):
    """One structure: the cases whose boundary distance is known, and the sum of those distances."""

    cases: Count
    millimetres: float = Field(ge=0)


class Lesions(Header):
    """The connected pieces of one structure. Estimated from a tally, these count patients."""

    found: Count
    missed: Count
    with_false: Count
    """The cases with a drawn piece that matches no lesion."""
    false: Count | None = None
    """Those pieces. A tally lacks this and the next, since one patient could add any number."""
    squares: int | None = Field(None, ge=0, lt=2**63)
    """The sum of the squares of each patient's number of lesions, for the interval."""


class Volumes(Header):
    """One structure's millilitres, summed over the 3D cases that have it and a known spacing."""

    cases: Count
    patients: Count
    true: float = Field(gt=0, lt=1e15)
    drawn: float = Field(ge=0, lt=1e15)
    error: float = Field(ge=0)
    """Of the absolute differences."""


class Healthy(Header):
    """The cases without any structure, and those of them in which something was drawn."""

    cases: Count
    with_mask: Count


class MaskValidation(Validated):
    candidates: list[dict[Name, list[Overlap]]]
    """For each of the method's: structure -> its overlap under each of the gate's thresholds."""


RESAMPLES = 400
"""How often a site draws its test patients anew. It never tells which it drew."""
CONFIDENCE_BINS = 10

Histogram = dict[Annotated[int, Field(ge=0, lt=BINS)], Count]
"""Bin of probability -> cases. Empty bins are left out, and those of few patients are merged."""
_EACH_DRAW = Field(min_length=RESAMPLES, max_length=RESAMPLES)


class Ranking(Header):
    positive: Histogram
    negative: Histogram


class Positives(Header):
    """A site's positive validation patients, to choose the screening threshold by."""

    histogram: Histogram


class Flagged(Header):
    """Patients with and without a disease, by whether the model points to it."""

    found: Count
    missed: Count
    false_alarms: Count
    cleared: Count


class Confidence(Header):
    """The cases whose top probability lies in one bin, with the sum of those probabilities."""

    cases: Count
    correct: Count
    probability: float = Field(ge=0)


class ClassDraws(Header):
    """In each draw: the cases of a class, those of them answered so, and all answered so."""

    cases: Annotated[list[Count], _EACH_DRAW]
    correct: Annotated[list[Count], _EACH_DRAW]
    answered: Annotated[list[Count], _EACH_DRAW]


class MaskDraws(Header):
    """In each draw: the cases that have a structure, and their summed Dice."""

    present: Annotated[list[Count], _EACH_DRAW]
    dice: Annotated[list[Annotated[float, Field(ge=0)]], _EACH_DRAW]


class PatientOverlap(Overlap):
    """Counts patients. Each has the mean Dice of their cases with the structure."""

    squares: float = Field(ge=0)
    """The sum of the squares of those means."""


class Counts(Header):
    """Of a site's test cases, or of a subgroup of them."""

    cases: Count
    patients: Count
    noise: dict[Name, float] = {}
    """If they were estimated from a `Tally`: its variances. There are then no draws."""


class ClassCounts(Counts):
    confusion: dict[Name, dict[Name, Count]]
    """True class -> answer -> cases."""
    class_patients: dict[Name, Count] | None = None
    """The patients who have a case of each true class. None in a record from before they were
    counted."""
    draws: dict[Name, ClassDraws]
    rankings: dict[Name, Ranking]
    """For each of the model's classes."""
    confidence: list[Confidence] = Field(min_length=CONFIDENCE_BINS, max_length=CONFIDENCE_BINS)
    screening: Ranking | None
    """Of patients, if the run names positive classes."""
    flagged: Flagged | None = None
    """None without a threshold, and in a record whose `screening` has no merged bins."""
    by_patient: dict[Name, Flagged] | None = None
    """For each class, the patients with a case of it and those with a case answered so. A class is
    left out if either side has fewer patients than the floor. None for subgroups and tallies, and
    in a record from before it was counted."""


class MaskCounts(Counts):
    structures: dict[Name, Overlap]
    draws: dict[Name, MaskDraws]
    boundaries: dict[Name, Boundary] = {}
    healthy: Healthy | None = None
    by_patient: dict[Name, PatientOverlap] | None = None
    """For each structure, under the same rules as that of `ClassCounts`."""
    lesions: dict[Name, Lesions] | None = None
    """None in a record from before they were counted."""
    volumes: dict[Name, Volumes] | None = None
    """A structure is left out if it was measured in fewer patients than the floor. None for
    subgroups, whose sums could be subtracted, for tallies, and in a record from before."""


class Tested(Header):
    """What a site's answer to `Evaluate` holds in every task. What does not apply is empty."""

    routed: dict[Name, Count] = {}
    """Cases by the site with the highest weight."""
    routed_groups: dict[Name, Count] = {}
    unfamiliar: Count | None = None
    clip_cosine: float | None = None
    """The sum over cases."""


class Evaluation(Tested, ClassCounts):
    subgroups: dict[Name, dict[Name, ClassCounts]] = {}
    """Column -> value -> counts, without the values that few cases have."""
    validation_positives: Histogram = {}
    """Only in a record from before `Positives` were asked for by themselves."""


class MaskEvaluation(Tested, MaskCounts):
    subgroups: dict[Name, dict[Name, MaskCounts]] = {}
