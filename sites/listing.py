"""What a site's table or folders say, before any image is decoded."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import date

from fedsim.config import Task
from sites.case import Case


@dataclass
class Listing:
    task: Task = "classification"
    """Which rows are cases: those with a label, or those with a mask."""
    subgroups: tuple[str, ...] = ()
    """Further columns to read."""
    cases: list[Case] = field(default_factory=list)
    missing: set[str] = field(default_factory=set)
    """The `file` of each case that is listed, and is not there."""
    labels: set[str] = field(default_factory=set)
    """Every label that the site typed: tidy, and before any alias."""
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
