"""Make federations with findings and with grades from the breast ultrasound or the skin data.

python benchmarks/studies.py FEDERATION DEST

It writes DEST/findings and DEST/grades, whose tables point at the images where they lie. Each
finding and grade follows from a case's diagnosis, by the rules below. Nobody has read them anew.
"""

import argparse
from pathlib import Path
from typing import Any

import tomli_w

from sites.catalogue.federation import Federation, read_federation
from sites.catalogue.survey import list_cases
from sites.demos.writing import write_labels

FINDINGS = {
    "breast": {"lesion": {"benign", "malignant"}, "malignant": {"malignant"}},
    "skin": {
        "malignant": {"mel", "bcc", "sccka"},
        "melanocytic": {"nv", "mel"},
        "keratinocytic": {"bkl", "akiec", "bcc", "sccka"},
    },
}
UNCERTAIN = {("akiec", "malignant")}
"""That class holds both precursors and carcinomas in situ."""
GRADES = {
    "breast": {"normal": {"normal"}, "benign": {"benign"}, "malignant": {"malignant"}},
    "skin": {
        "benign": {"nv", "bkl", "df", "vasc"},
        "precursor": {"akiec"},
        "malignant": {"mel", "bcc", "sccka"},
    },
}


def write(
    source: Federation, folder: Path, cells: dict[str, dict[str, Any]], settings: dict[str, Any]
) -> None:
    """`cells` has, for each diagnosis, what a row says of it."""
    for site in source.sites:
        rows = [
            {"file": site.path / case.file, "patient_id": case.patient_id}
            | {"acquired": case.acquired, **cells[case.label]}
            for case in list_cases(site)
        ]
        (folder / site.name).mkdir(parents=True)
        write_labels(folder / site.name, rows)
    order = {"order": [site.name for site in source.sites]} if source.ordered else {}
    text = tomli_w.dumps({"name": f"{source.name}-{folder.name}", **order, "settings": settings})
    (folder / "federation.toml").write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("federation", type=Path)
    parser.add_argument("dest", type=Path)
    given = parser.parse_args()
    source = read_federation(given.federation.resolve())
    kind = "breast" if list_cases(source.sites[0])[0].label in GRADES["breast"] else "skin"
    grades = {label: {"label": grade} for grade, own in GRADES[kind].items() for label in own}
    findings = {
        label: {
            name: -1 if (label, name) in UNCERTAIN else int(label in own)
            for name, own in FINDINGS[kind].items()
        }
        for label in grades
    }
    write(source, given.dest / "findings", findings, {"task": "multilabel"})
    write(source, given.dest / "grades", grades, {"task": "ordinal", "grades": [*GRADES[kind]]})


if __name__ == "__main__":
    main()
