"""Sites that list their cases in a labels.csv."""

import csv
from pathlib import Path

from sites.case import SPLIT_NAMES, Case
from sites.dates import DATE_ADVICE, parse_date
from sites.errors import DataError
from sites.federation import SiteSpec
from sites.labels import class_name

_REQUIRED = ("file", "label")


def cases_in_table(path: Path, spec: SiteSpec) -> list[Case]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = [[cell.strip() for cell in row] for row in csv.reader(file)] or [[]]
    except (UnicodeDecodeError, csv.Error) as error:
        raise DataError([f"{path} is not UTF-8 CSV. Save it as 'CSV UTF-8'."]) from error
    columns = _find_columns(header, path, spec)
    cases, problems = [], []
    for line, row in enumerate(rows, start=2):
        if not any(row):
            continue
        cells = {role: row[index] for role, index in columns.items() if index < len(row)}
        try:
            cases.append(_case(cells, spec))
        except ValueError as error:
            problems.append(f"{path}, line {line}: {error}")
    if problems or not cases:
        raise DataError(problems or [f"{path} lists no image. Add one row for each."])
    return cases


def _find_columns(header: list[str], path: Path, spec: SiteSpec) -> dict[str, int]:
    names = [name.lower() for name in header]
    columns = {}
    for role, given in spec.columns:
        name = (given or role).lower()
        if name in names:
            columns[role] = names.index(name)
        elif given or role in _REQUIRED:
            raise DataError(
                [
                    f"{path} has no column '{name}', only: {', '.join(header) or 'none'}. Rename "
                    f"the column, or name it under [sites.{spec.name}.columns] in federation.toml."
                ]
            )
    return columns


def _case(cells: dict[str, str], spec: SiteSpec) -> Case:
    for role in _REQUIRED:
        if not cells.get(role):
            raise ValueError(f"the {role} is blank. Fill it in, or remove the row.")
    split, acquired = cells.get("split", "").lower(), cells.get("acquired")
    if split and split not in SPLIT_NAMES:
        raise ValueError(f"'{split}' is no split. Write train, validation or test, or nothing.")
    try:
        day = parse_date(acquired) if acquired else None
    except ValueError:
        raise ValueError(f"'{acquired}' is not a date. {DATE_ADVICE}") from None
    return Case(
        file=Path(cells["file"].replace("\\", "/")).as_posix(),
        label=class_name(cells["label"], spec.aliases),
        patient_id=cells.get("patient_id", ""),
        acquired=day,
        split=SPLIT_NAMES.get(split),
    )
