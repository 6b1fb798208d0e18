"""What an importer found, before any of it is written."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Entry:
    """One row of a site's labels.csv."""

    file: Path | None
    """None where the download lacks it."""
    label: str
    patient_id: str
    """The patient, or else the lesion or stream. Blank where the data set names none."""
    mask: Path | None = None
    acquired: str = ""
    split: str = ""
    series_uid: str = ""
    """Stands in for `file` where a DICOM series may share its folder with others."""
    together: str = ""
    case_id: str = ""
    box: str = ""
    findings: dict[str, str] = field(default_factory=dict)
    """In place of a label: for each, 1 if present, 0 if absent, -1 if uncertain, or blank."""
    extras: dict[str, str] = field(default_factory=dict)
    name: str = ""
    """What the publisher calls the image."""


@dataclass
class Plan:
    name: str
    order_note: str
    """Where the order of `sites` comes from, and whether it is a chronology."""
    sites: dict[str, list[Entry]] = field(default_factory=dict)
    """In order. Those that stay empty are not written."""
    ordered: bool = True
    """Whether that order is written down."""
    hospital: str | None = None
    """Set where the sites draw on one list of patients."""
    export: Path | None = None
    """The folder in which series are looked up by their UID."""
    no_columns: list[str] = field(default_factory=list)
    """Columns that are switched off, so that no further column is taken for one of them."""
    synthetic: bool = False
    structures: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    """The values that stand for each in the masks."""
    settings: dict[str, Any] = field(default_factory=dict)
    site_keys: dict[str, object] = field(default_factory=dict)
    """Further keys that every site gets in federation.toml."""
    own_keys: dict[str, dict[str, object]] = field(default_factory=dict)
    """Those that one site gets."""
    groups: str = "patients"
    """What `patient_id` counts."""
    paper: str = ""
    paper_cases: dict[str, int] = field(default_factory=dict)
    paper_total: int | None = None
    left_out: Counter[str] = field(default_factory=Counter)
    """Rows by the reason, worded to follow 'Left out 3 rows'."""
    not_found: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _taken: set[Path] = field(default_factory=set)

    @property
    def entries(self) -> list[Entry]:
        return [entry for entries in self.sites.values() for entry in entries]

    def add(self, site: str, entry: Entry) -> None:
        if not entry.file:
            self.not_found.append(entry.name)
        elif entry.file in self._taken:
            self.left_out["naming an image that is listed already"] += 1
        else:
            self._taken.add(entry.file)
            self.sites.setdefault(site, []).append(entry)

    def expect(self, paper: str, cases: dict[str, int]) -> None:
        """Fix the sites' order, and their sizes, as a paper gives them."""
        self.paper, self.paper_cases, self.paper_total = paper, cases, sum(cases.values())
        self.sites = {site: [] for site in cases}

    def put_largest_first(self) -> None:
        self.sites = dict(sorted(self.sites.items(), key=lambda site: (-len(site[1]), site[0])))


def convention(rule: str) -> str:
    return f"The order is a convention, not a chronology: {rule}."


ONE_SITE = convention("there is only one site")
DK_DDIL = "DK-DDIL supplement, table 3"
DCRM_VIT = "DCRM-ViT supplement, section 2"
