"""What a site says of itself, before a run's first turn."""

from collections import Counter
from collections.abc import Mapping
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
