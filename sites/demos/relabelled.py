"""The first few invented hospitals, with findings or grades in place of their diagnoses."""

import csv
from collections.abc import Callable, Mapping
from pathlib import Path

from sites.demos.hospitals import HOSPITALS, write_hospitals
from sites.demos.writing import write_labels

_SITES = (*HOSPITALS[:3], HOSPITALS[5])
_FINDINGS = {
    "solid": ("nodule", "carcinoma", "calcification"),
    "spiculated": ("carcinoma",),
    "calcified": ("calcification",),
}
_UNRECORDED = {("Brindlewick", "spiculated")}
_GRADES = {
    "benign": ("cyst", "abscess"),
    "doubtful": ("nodule", "calcification"),
    "malignant": ("carcinoma",),
}


def write_findings(folder: Path) -> None:
    def cells(site: str, label: str) -> dict[str, object]:
        recorded = (name for name in _FINDINGS if (site, name) not in _UNRECORDED)
        return {name: int(label in _FINDINGS[name]) for name in recorded}

    _write(folder, {"task": "multilabel"}, cells)


def write_grades(folder: Path) -> None:
    grade = {label: name for name, labels in _GRADES.items() for label in labels}
    settings = {"task": "ordinal", "grades": [*_GRADES], "positive": ["malignant"]}
    _write(folder, settings, lambda _, label: {"label": grade[label]})


def _write(
    folder: Path, settings: Mapping[str, object], cells: Callable[[str, str], dict[str, object]]
) -> None:
    write_hospitals(folder, settings=settings, hospitals=_SITES)
    for site in (folder / hospital.name for hospital in _SITES):
        with (site / "labels.csv").open(encoding="utf-8", newline="") as table:
            rows = [(row.pop("label"), row) for row in csv.DictReader(table)]
        write_labels(site, [row | cells(site.name, label) for label, row in rows])
