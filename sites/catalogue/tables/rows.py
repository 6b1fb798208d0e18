"""What each row of a table says. No file that it names is looked at here."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial

from fedsim.errors import first_few
from fedsim.metrics.subgroups import Grouping, grouping
from sites.catalogue.aliases import site_classes
from sites.catalogue.case import SPLIT_NAMES, Case, Crop, Listing
from sites.catalogue.spec import SiteSpec
from sites.catalogue.tables.cells import readable_lines
from sites.catalogue.tables.columns import (
    BOX,
    CASE_ID,
    PACS_KEYS,
    Table,
    no_column,
    places_of,
    with_asked_columns,
)
from sites.catalogue.tables.findings import finding_columns, finding_labels
from sites.catalogue.tables.one_hot import class_columns, doubt_marks, marked_class
from sites.catalogue.tables.sheets import Line
from sites.catalogue.values.bands import group_names
from sites.catalogue.values.boxes import parse_box
from sites.catalogue.values.dates import DATE_ADVICE, parse_dates, why_no_date
from sites.catalogue.values.labels import is_blank, plain_number, tidy_label
from sites.catalogue.values.patient_ids import patient_id, patient_ids, patient_key
from sites.errors import DataError

_ROUNDED = re.compile(r"\d(?:[.,]\d+)?E\+\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    line: int
    case: Case
    """With `file` and `mask` as they were typed."""
    keys: dict[str, str]
    """The accession number and UIDs that it gives, the most exact first."""
    cells: list[str]
    typed_date: str
    days: Sequence[date] = ()
    """All that the date can mean."""


def read_rows(table: Table, spec: SiteSpec, listing: Listing) -> list[Row]:
    """The rows that are cases. What is wrong with the others goes into `listing`."""
    table = with_asked_columns(table, spec, listing)
    asked = {entry: _grouping(entry, table) for entry in listing.subgroups}
    columns = [each.column for each in asked.values()]
    table = replace(table, lines=readable_lines(table, columns, spec))
    several = listing.task.has_findings
    classes = finding_columns(table, spec, columns) if several else class_columns(table, spec)
    if not (classes or {"label", "mask"} & table.columns.keys()):
        raise no_column(table.path, "label", table.header, spec.name)
    if not table.lines:
        raise DataError(f"{table.path} lists no image. Add one row for each.")
    _note_columns(table, classes, listing)
    listing.problems += [] if several else doubt_marks(table, classes, spec)
    findings = finding_labels(table, classes, spec, listing) if several else {}
    places = {n: at[0] for n, each in asked.items() if (at := places_of(each.column, table.header))}
    listing.columns = set(places)
    rows, crop = [], partial(_crop, spec=spec, listing=listing)
    for line in table.lines:
        try:
            label = findings.get(line.number)
            rows.append(_row(table, line, classes, places, label, crop))
        except ValueError as error:
            listing.problems.append(f"{table.path}, line {line.number}: {error}")
    typed = {row.line: row.case.label for row in rows}
    rows = _without_unlabelled(table, _tidied(table, rows, spec, listing), typed, listing)
    for entry in places:
        rows = _grouped(table, rows, entry, asked[entry], listing)
    return _with_dates(table, rows, spec, listing)


def _grouping(entry: str, table: Table) -> Grouping:
    """A column's own name may end as edges do."""
    return Grouping(entry) if entry in table.header else grouping(entry)


def _grouped(
    table: Table, rows: list[Row], entry: str, asked: Grouping, listing: Listing
) -> list[Row]:
    """With each row's group for `entry` in place of what was typed."""
    names: dict[str, str] = {}
    try:
        names = group_names(asked, [dict(row.case.subgroups)[entry] for row in rows])
    except ValueError as error:
        listing.problems.append(f"{table.path}: the column {error}")

    def named(case: Case) -> Case:
        own = ((key, names.get(cell, "") if key == entry else cell) for key, cell in case.subgroups)
        return replace(case, subgroups=tuple(pair for pair in own if pair != (entry, "")))

    return [replace(row, case=named(row.case)) for row in rows]


def _note_columns(table: Table, classes: list[int], listing: Listing) -> None:
    taken = [
        f"{role} from '{table.header[index]}'"
        for role, index in table.columns.items()
        if table.header[index].lower() != role
    ]
    if classes:
        taken.append(f"label from the marks under {', '.join(table.header[i] for i in classes)}")
    if taken:
        listing.notes.append(f"{table.path.name} gives {'; '.join(taken)}.")


def _row(
    table: Table,
    line: Line,
    classes: list[int],
    subgroups: dict[str, int],
    label: str | None,
    crop: Callable[[dict[str, str]], Crop | None],
) -> Row:
    """With its label, patient and subgroups as typed: what they mean depends on their columns.

    A `label` is given where the row's findings have been read already.
    """
    if any(line.cells[len(table.header) :]):
        raise ValueError(
            "it has more cells than the header. Put quotation marks around a value that holds "
            "the delimiter, or give each column a name."
        )
    typed = {role: line.cells[i] for role, i in table.columns.items() if i < len(line.cells)}
    if label is None:
        label = marked_class(table, line, classes) if classes else typed.get("label", "")
    cells = {role: plain_number(cell) for role, cell in typed.items() if not is_blank(cell)}
    keys = {role: cells[role] for role in PACS_KEYS if role in cells and "file" not in cells}
    for cell in (cells.get("patient_id", ""), cells.get(CASE_ID, ""), *keys.values()):
        if _ROUNDED.fullmatch(cell):
            raise ValueError(
                f"a spreadsheet has rounded an id to {cell}. Export it again, with ids as text."
            )
    split = tidy_label(cells["split"]) if "split" in cells else ""
    if split and split not in SPLIT_NAMES:
        raise ValueError(f"'{split}' is no split. Write train, validation or test, or nothing.")
    case = Case(
        file=cells.get("file", ""),
        label=label,
        patient_id=cells.get("patient_id", ""),
        together=cells.get("together") or (_study(cells) if "file" in cells else ""),
        split=SPLIT_NAMES.get(split),
        mask=cells.get("mask", ""),
        subgroups=tuple((name, line.cells[index]) for name, index in subgroups.items()),
        case_id=cells.get(CASE_ID, ""),
        crop=crop(cells),
    )
    return Row(line.number, case, keys, line.cells, cells.get("acquired", ""))


def _crop(cells: dict[str, str], spec: SiteSpec, listing: Listing) -> Crop | None:
    """From a row's cells that are not blank. Raises ValueError."""
    if listing.region == BOX:
        return Crop(box=parse_box(cells[BOX]) if BOX in cells else ())
    named = tuple((name, tuple(values)) for name, values in sorted(spec.structures.items()))
    return Crop(structures=named) if listing.region else None


def _study(cells: dict[str, str]) -> str:
    known = (role for role in reversed(PACS_KEYS) if role in cells and patient_id(cells[role]))
    return next((f"{role} {patient_key(cells[role])}" for role in known), "")


def _tidied(table: Table, rows: list[Row], spec: SiteSpec, listing: Listing) -> list[Row]:
    labels = {row.case.label: row.case.label for row in rows}
    if not listing.task.has_findings:
        labels = site_classes(labels, spec, listing)
    ids = patient_ids(row.case.patient_id for row in rows)
    tidied = []
    for row in rows:
        patient, together = ids[row.case.patient_id]
        case = replace(
            row.case,
            label=labels[row.case.label],
            patient_id=patient,
            together=row.case.together or together,
        )
        if case.label and not (row.keys or case.file):
            name = next(role for role in ("file", *PACS_KEYS) if role in table.columns)
            problem = f"{table.path}, line {row.line}: the {name} is blank."
            listing.problems.append(f"{problem} Fill it in, or remove the row.")
        else:
            tidied.append(Row(row.line, case, row.keys, row.cells, row.typed_date))
    return tidied


def _without_unlabelled(
    table: Table, rows: list[Row], typed: dict[int, str], listing: Listing
) -> list[Row]:
    """A table with masks and no label at all is for segmentation, and keeps its rows."""
    masked = [row for row in rows if row.case.mask and (row.case.file or row.keys)]
    labelled = [] if listing.task.has_masks else [row for row in rows if row.case.label]
    kept, needed = labelled or masked, listing.task.column
    dropped = sorted({row.line for row in rows} - {row.line for row in kept})
    words = sorted({f"'{typed[line]}'" for line in dropped if typed[line] and needed == "label"})
    advice = f"{first_few(words)} names no class, unless an alias makes it one. " if words else ""
    if not (kept or listing.problems):
        raise DataError(
            [f"{table.path} has no row with a {needed}. {advice}Fill in each image's {needed}."]
        )
    if dropped:
        listing.left_out["unlabelled"] += len(dropped)
        listing.warnings.append(
            f"{table.path}: unlabelled rows are left out, {len(dropped)} in all "
            f"(line {first_few(map(str, dropped))}). {advice}Give them a {needed} to use them."
        )
    return kept


def _with_dates(table: Table, rows: list[Row], spec: SiteSpec, listing: Listing) -> list[Row]:
    days = parse_dates((row.typed_date for row in rows if row.typed_date), spec.date_order)
    listing.problems += [
        f"{table.path}, line {row.line}: {why_no_date(row.typed_date, spec.date_order)}. "
        f"{DATE_ADVICE} If it is unknown, leave it blank."
        for row in rows
        if row.typed_date and not days[row.typed_date]
    ]
    days = {text: readings for text, readings in days.items() if readings}
    first = min((readings[0] for readings in days.values()), default=None)
    at_most = min((readings[-1] for readings in days.values()), default=None)
    # Only the site's first date is ever used, so doubt about the others does no harm.
    if first != at_most and not spec.joined:
        row = next(row for row in rows if first in days.get(row.typed_date, ()))
        listing.earliest_at_most = at_most
        listing.warnings.append(
            f"{table.path}, line {row.line}: the date '{row.typed_date}' is ambiguous, since day "
            f"and month cannot be told apart, so the site began between {first} and {at_most}. "
            f'Put date_order = "dmy" or "mdy" under [sites.{spec.name}] in federation.toml.'
        )
    return [
        replace(row, case=replace(row.case, acquired=own[0]), days=own)
        if (own := days.get(row.typed_date))
        else row
        for row in rows
    ]
