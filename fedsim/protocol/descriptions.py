"""What a site says of itself, before a run's first turn."""

from collections import Counter
from collections.abc import Collection, Mapping
from datetime import date
from typing import Self

from pydantic import Field, model_validator

from fedsim.protocol.base import (
    Count,
    Digest,
    Header,
    Name,
    Ordinal,
    SplitName,
)


class BackboneShape(Header):
    width: Ordinal
    depth: Ordinal
    top_blocks: Ordinal
    grid: tuple[Ordinal, ...] = Field(min_length=2, max_length=3)
    """Patches along the rows and columns; for volumes, first along the slices."""
    tokens: Ordinal
    """In one sequence, the class token included."""


class ClipShape(Header):
    weights: Digest
    width: Ordinal


class Software(Header):
    """What must be the same at every site for their tensors to mean the same."""

    version: Name
    weights: Digest
    preprocessing: Digest
    shape: BackboneShape
    clip: ClipShape | None = None
    method: Digest | None = None
    """Of a user's own method file."""


class Batch(Header):
    """The training cases that a site teaches in one turn. Each image of a case counts as one."""

    number: Ordinal
    """It rises from turn to turn, and may leave gaps."""
    period: date | None = None
    """The first day of the period that it ends with, in a run that goes by the calendar."""
    train: dict[Name, Count] = Field(min_length=1)
    """The cases of each class that it teaches."""
    cases: Ordinal
    replaces: list[Ordinal] = []
    """Earlier batches whose cases it teaches again, so that their sums no longer count."""
    known: list[Name] = []
    """The classes that the site has taught by the end of it."""
    validation: dict[Name, Count] = {}
    """The validation cases that the site had by then. A guarded site does not say."""
    validation_cases: Count = 0


class News(Header):
    """What an update found, in cases. Those that are `waiting` are too few to be taught yet."""

    new: Count = 0
    changed: Count = 0
    gone: Count = 0
    waiting: Count = 0


class Holdings(Header):
    """What a site's data is. `train`, `validation` and `test` count cases by class.

    In segmentation the classes are structures, and a case has any number of them.
    """

    site: Name
    group: Name | None
    joined: date | None
    """The date that the site gives, or else the first day of the month of its earliest image."""
    joined_at_most: date | None = None
    """Where day and month cannot be told apart: the latest that `joined` can truly be."""
    synthetic: bool
    is_volume: bool
    left_out: dict[Name, Count] = Field(max_length=8)
    """Rows that became no case, by reason."""
    patients: Count
    """Those with an id, and one for each case without."""
    without_patient_id: Count
    min_class_size: Ordinal
    """In patients: the run's, or the site's own if that is higher."""
    teaches: list[Name] | None = None
    """The classes that enough patients have a training case of. The rest are withheld.

    None in a run that began when the floor counted cases.
    """
    training_cases: Count
    """Those that it will learn from."""
    train_images: dict[Name, Count] | None = None
    """Where cases have several images: `train` in images, which is what a turn counts."""
    training_images: Count | None = None
    """Likewise for `training_cases`."""
    splits: dict[SplitName, Count] = Field(min_length=3)
    given_splits: list[SplitName] = Field([], max_length=3)
    """Those that the site gives itself, if it gives every case one."""
    train: dict[Name, Count]
    validation: dict[Name, Count]
    test: dict[Name, Count]
    subgroups: list[Name]
    """Those of the run's columns that its table fills."""
    modalities: dict[Name, Count] = Field({}, max_length=32)
    """Cases by DICOM's code for what they are. Those whose files do not say are left out."""
    windowed: Count = 0
    """Cases that are shown through the CT window."""
    unscaled: Count = 0
    """Cases whose files say neither what they are nor which values are black and white."""
    stretched: Count = 0
    """Cases that are scaled by their own percentiles, those included."""
    unmet_window: tuple[float, float] | None = None
    """Centre and width, if most of its CT files ask for a window far from the default one."""
    loops: Count = 0
    """Cine loops, for each of which one frame stands."""
    series: Name | None = None
    """The site's own rule for choosing among a study's series."""
    content: Digest
    """Of its images and labels. `data` also covers their split."""
    data: Digest
    grouping: Digest | None = None
    """Of which cases share a patient, and of their subgroups."""
    batches: list[Batch] | None = None
    """None if it teaches all its training cases in one turn."""
    news: News | None = None
    erased: list[Count] = []
    """For each patient whom it has erased: the first batch that they bore on, or 0 for none."""

    @property
    def lessons(self) -> list[Batch]:
        """One for each turn that it needs."""
        if self.batches is not None or not (self.taught and self.training_cases):
            return self.batches or []
        whole = Batch(
            number=1,
            train={name: (self.train_images or self.train)[name] for name in self.taught},
            cases=self.training_images or self.training_cases,
            known=self.taught,
            validation=self.validation,
            validation_cases=self.splits["validation"],
        )
        return [whole]

    def as_of(self, number: int, classes: Collection[str]) -> Self:
        """With what it had taught of `classes` by that batch, and its validation cases then."""
        if self.batches is None:
            return self
        last = next((each for each in self.batches[::-1] if each.number <= number), None)
        then = {
            "teaches": [name for name in last.known if name in classes] if last else [],
            "validation": last.validation if last else {},
            "splits": self.splits | {"validation": last.validation_cases if last else 0},
        }
        return self.model_copy(update=then)

    @property
    def classes(self) -> dict[str, int]:
        """The cases of each class, in all splits."""
        total = Counter(self.train) + Counter(self.validation) + Counter(self.test)
        return dict(sorted(total.items()))

    @property
    def taught(self) -> list[str]:
        if self.teaches is None:
            return taught(self.train, self.min_class_size)
        return sorted(self.teaches)

    @model_validator(mode="after")
    def _teaches_what_it_has(self) -> Self:
        named = self.teaches or []
        if len({*named}) < len(named) or not all(self.train.get(name) for name in named):
            raise ValueError("it would teach a class twice, or without a training case")
        if (images := self.train_images) is not None and (
            images.keys() != self.train.keys()
            or any(images[name] < cases for name, cases in self.train.items())
            or (self.training_images or 0) < self.training_cases
        ):
            raise ValueError("it has fewer training images than cases")
        numbers = [batch.number for batch in self.batches or []]
        if numbers != sorted({*numbers}):
            raise ValueError("its batches are not in order")
        return self


class Description(Holdings):
    """A site's answer to `Describe`."""

    software: Software
    libraries: dict[Name, Name] = Field(max_length=16)
    """Their versions, for the record."""


class Offer(Description):
    """A site's answer to `Consent`. It holds no count, and so costs nothing."""

    dated: bool
    budget_left: float | None
    """The highest epsilon that a run could have before this one. None if there is no limit."""
    budget_after: float | None
    sum_key: Digest


def taught(sizes: Mapping[str, int], min_class_size: int) -> list[str]:
    """The classes that are large enough to be learnt from."""
    return sorted(label for label, count in sizes.items() if count >= min_class_size)
