"""Cells that say something else than their text: ditto marks, and what a workbook hides."""

import re
from collections.abc import Iterable

from sites.catalogue.spec import SiteSpec
from sites.catalogue.tables.columns import Table, places_of
from sites.catalogue.tables.sheets import DATE_CELL, HIDDEN_COLUMN, UNCALCULATED, Line
from sites.errors import DataError

_LONGEST = 4096
_QUOTES = "\"'`\u00b4\u2018\u2019\u201c\u201d\u201e\u2032\u2033\u3003\uff02\u00bb\u00ab"
_DITTO = re.compile(
    rf"[-\u2013\u2014 ]*(?:[{_QUOTES} ]+|,,|//|\|\|)[-\u2013\u2014 ]*|\^+|\u2191|\u540c\u4e0a"
    r"|(?:ditt?o|idem|ibid|dto)\.?|do\.|- ?do ?-|s\. ?o\."
    r"|(?:same as|as|see) (?:above|before|prev(?:ious)?)\.?",
    re.IGNORECASE,
)
# In another column, these could be findings.
_SAME_PATIENT = re.compile(r"same(?: patient| pt\.?)?|above|=", re.IGNORECASE)


def readable_lines(table: Table, subgroups: Iterable[str], spec: SiteSpec) -> list[Line]:
    """The lines, each as wide as the header, with what stands above each ditto mark in its place.

    Only the columns that are read can be a problem.
    """
    roles = {place: "" for name in subgroups for place in places_of(name, table.header)[:1]}
    if isinstance(spec.columns.label, list):
        roles |= {
            at: "label" for name in spec.columns.label for at in places_of(name, table.header)
        }
    roles |= {place: role for role, place in table.columns.items()}
    guessed = "label" not in roles.values() and "mask" not in table.columns
    lines, problems = [], []
    above: list[str] = []
    for line in table.lines:
        cells = line.cells + [""] * (len(table.header) - len(line.cells))
        faults = {at: why for at, why in line.doubts.items() if guessed and why == UNCALCULATED}
        for place, cell in enumerate(cells):
            role = roles.get(place)
            is_ditto = _is_ditto(cell, role)
            if is_ditto and any(above[place : place + 1]):
                cells[place], is_ditto = above[place], False
            if role is None:
                continue
            if _counts(doubt := line.doubts.get(place, ""), role, spec):
                faults[place] = doubt
            elif len(cell) > _LONGEST:
                faults[place] = f"is over the limit of {_LONGEST:,} characters. Shorten it"
            elif is_ditto:
                faults[place] = "is a ditto mark with nothing above it. Write the value out"
        problems += [
            f"{table.path}, line {line.number}: the cell under '{table.header[place]}' {why}."
            for place, why in faults.items()
            if place < len(table.header)
        ]
        lines.append(line._replace(cells=(above := cells)))
    if problems:
        raise DataError(problems)
    return lines


def _is_ditto(cell: str, role: str | None) -> bool:
    marks = (_DITTO, _SAME_PATIENT) if role == "patient_id" else (_DITTO,)
    return len(cell) < 20 and any(mark.fullmatch(cell) for mark in marks)


def _counts(doubt: str, role: str, spec: SiteSpec) -> bool:
    if doubt == HIDDEN_COLUMN:  # Ids are hidden for discretion, but labels because they are old.
        return role in ("label", "split") and not getattr(spec.columns, role)
    return bool(doubt) and not (doubt == DATE_CELL and role == "acquired")
