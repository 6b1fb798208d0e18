"""A labelled image, and the list of them that a site's table or folders give."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

from fedsim.tasks import DEFAULT_TASK, Task
from sites.catalogue.values.findings import present_in
from sites.catalogue.values.patient_ids import patient_key

Split = Literal["train", "validation", "test"]

SPLITS: tuple[Split, ...] = ("train", "validation", "test")
SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}

Bounds = tuple[tuple[int, int], ...]
"""Along each axis: the first pixel that is inside, from 0, and the first beyond."""


@dataclass(frozen=True)
class Crop:
    box: Bounds | None = None
    """Along x, y and z as the table gives it, or empty if it gives none. None for the mask."""
    structures: tuple[tuple[str, tuple[int | str, ...]], ...] = ()
    """The site's, which say what counts in a mask."""


@dataclass(frozen=True)
class Case:
    """One image or volume. Under the setting `by_case`, several of these can make one case."""

    file: str
    """From the site's folder, with forward slashes."""
    label: str
    patient_id: str = ""
    """As the site spelt it. Blank where nothing says whose the case is."""
    acquired: date | None = None
    split: Split | None = None
    parts: tuple[str, ...] = ()
    """The files of a DICOM series picked out of a folder. `file` is then only its unique name."""
    mask: str = ""
    subgroups: tuple[tuple[str, str], ...] = ()
    """Each entry of the setting `subgroups` with the case's group, if it has one."""
    together: str = ""
    """What keeps cases on one side without saying whose they are, such as their study."""
    case_id: str = ""
    """Only under the setting `by_case`."""
    crop: Crop | None = None
    """Only under the setting `region.by`."""

    def classes(self, *, findings: bool) -> list[str]:
        """Those that its label gives it."""
        return present_in(self.label) if findings else [self.label]

    @property
    def patient(self) -> str:
        """Who must stay within one split. A case without an id is its own patient."""
        if self.patient_id:
            return f"id:{patient_key(self.patient_id)}"
        return f"with:{self.together}" if self.together else f"file:{self.file}"


@dataclass
class Listing:
    task: Task = DEFAULT_TASK
    """Which rows are cases: those with a label, or those with a mask."""
    subgroups: tuple[str, ...] = ()
    """Further columns or DICOM tags to read, as the setting names them."""
    region: str | None = None
    """The setting `region.by`."""
    by_case: bool = False
    cases_are_patients: bool = False
    """Whether `case_id` is taken for the patient, only because no other column names one."""
    columns: set[str] = field(default_factory=set)
    """Those of the `subgroups` that the table has."""
    cases: list[Case] = field(default_factory=list)
    missing: set[str] = field(default_factory=set)
    """The `file` of each case that is listed, and is not there."""
    labels: set[str] = field(default_factory=set)
    """Every label that the site typed: tidy, and before any alias."""
    guessed_findings: list[str] = field(default_factory=list)
    """Those that a site is taken to record, only because some row lists them."""
    problems: list[str] = field(default_factory=list)
    """These stop a run."""
    unreadable: list[str] = field(default_factory=list)
    """One message for each damaged file. These stop a run unless it skips bad files."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """How the site was read, where that is not plain."""
    left_out: Counter[str] = field(default_factory=Counter)
    descriptions: Counter[str] = field(default_factory=Counter)
    """Of the DICOM series that were picked as volumes."""
    earliest_at_most: date | None = None
    """Where day and month cannot be told apart: the latest that the first date can be."""

    def classes(self) -> set[str]:
        return {n for case in self.cases for n in case.classes(findings=self.task.has_findings)}
