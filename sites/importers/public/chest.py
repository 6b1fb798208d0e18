"""Chest X-rays with several findings each: CheXpert and NIH ChestX-ray14.

Each comes from one hospital and names no scanner or date. So the sites are the projections, which
differ as hospitals do, in equipment and in how ill the patients are.
"""

from collections.abc import Sequence
from pathlib import PurePosixPath

from fedsim.errors import InputError
from fedsim.tasks import task_for
from sites.catalogue.values.labels import plain_number
from sites.importers.download import PICTURES, Download, pick, stem
from sites.importers.plan import Entry, Plan, convention

_CHEXPERT = (
    *("enlarged cardiomediastinum", "cardiomegaly", "lung opacity", "lung lesion", "edema"),
    *("consolidation", "pneumonia", "atelectasis", "pneumothorax", "pleural effusion"),
    *("pleural other", "fracture", "support devices"),
)
_MARKS = {"1": "1", "1.0": "1", "0": "0", "0.0": "0", "-1": "-1", "-1.0": "-1", "": "0"}
_NIH = (
    *("atelectasis", "cardiomegaly", "consolidation", "edema", "effusion", "emphysema"),
    *("fibrosis", "hernia", "infiltration", "mass", "nodule", "pleural thickening"),
    *("pneumonia", "pneumothorax"),
)
_NIH_LISTS = {"train_val_list.txt": "train", "test_list.txt": "test"}
_FRONTAL = ("PA", "AP")
_NO_VIEW = "without a known projection"


def chexpert(download: Download) -> Plan:
    """A finding that the report does not mention is absent. 'No Finding' is no finding.

    Were it unknown, nearly all that is known of most findings would be that they are there.
    """
    tables = [path for name in ("train.csv", "valid.csv") if (path := download.find(name))]
    if not tables:
        raise download.lacks("train.csv or valid.csv")
    images = download.index(PICTURES, near=tables[0], key=lambda file: _view(file.parts))
    plan = _plan("CheXpert", [*_FRONTAL, "lateral"])
    plan.notes.append(
        "A finding that the report does not mention is written as absent (0). An uncertain one "
        "(-1) is neither taught nor scored."
    )
    for table in tables:
        for row in download.rows(table, "path", "frontal/lateral", "ap/pa", *_CHEXPERT):
            parts = PurePosixPath(row["path"].replace("\\", "/")).parts
            for name in (name for name in _CHEXPERT if row[name] not in _MARKS):
                raise InputError(
                    f"{table} has '{row[name]}' under {name} for {row['path']}, which is not 1, 0, "
                    "-1 or blank. Use the table as it was published."
                )
            lateral = row["frontal/lateral"].lower() == "lateral"
            if (site := "lateral" if lateral else row["ap/pa"].upper()) not in plan.sites:
                plan.left_out[_NO_VIEW] += 1
                continue
            split = "train" if table.stem.lower() == "train" else "validation"
            entry = Entry(
                images.get(_view(parts)),
                "",
                _view(parts).partition("/")[0],
                findings={name: _MARKS[row[name]] for name in _CHEXPERT},
                extras=pick(row, sex="sex", age="age") | {"published_split": split},
                name=row["path"],
            )
            plan.add(site, entry)
    return plan


def nih(download: Download) -> Plan:
    table = download.require(
        "Data_Entry_2017_v2020.csv", "Data_Entry_2017.csv", "sample_labels.csv"
    )
    images = download.index(PICTURES, near=table)
    published = {
        stem(name): split
        for listing, split in _NIH_LISTS.items()
        if (path := download.find(listing))
        for name in path.read_text(encoding="utf-8-sig", errors="replace").split()
    }
    plan = _plan("NIH ChestX-ray14", _FRONTAL)
    for row in download.rows(table, "image index", "finding labels", "patient id", "view position"):
        name, typed = row["image index"], row["finding labels"].lower().replace("_", " ")
        found = {each.strip() for each in typed.split("|")} - {"no finding"}
        for other in sorted(found - {*_NIH, ""}):
            raise InputError(
                f"{table} has the finding '{other}' for {name}, which is none of the "
                f"{len(_NIH)}. Use the table as it was published."
            )
        if not typed:
            plan.left_out["without labels"] += 1
        elif (site := row["view position"].upper()) not in plan.sites:
            plan.left_out[_NO_VIEW] += 1
        else:
            sex = "patient sex" if "patient sex" in row else "patient gender"
            extras = pick(row, sex=sex, age="patient age")
            entry = Entry(
                images.get(stem(name)),
                "",
                plain_number(row["patient id"]),
                findings={each: str(int(each in found)) for each in _NIH},
                extras=extras | {"published_split": published.get(stem(name), "")},
                name=name,
            )
            plan.add(site, entry)
    return plan


def _plan(name: str, views: Sequence[str]) -> Plan:
    return Plan(
        name,
        convention("the standard projection, PA, comes first"),
        sites={view: [] for view in views},
        hospital=name,
        settings={"task": task_for("findings").name},
        notes=[
            "The sites are projections, not hospitals: all images come from one. A patient with "
            "several projections is in the same split at each site."
        ],
    )


def _view(parts: Sequence[str]) -> str:
    """As patient00001/study1/view1_frontal. The folders above differ from copy to copy."""
    return stem("/".join(parts[-3:]))
