"""Lead a site's cases back to their rows, for the cells that a `Case` does not keep."""

from dataclasses import dataclass
from datetime import date
from pathlib import PurePosixPath

from sites.catalogue.case import Case, Listing
from sites.catalogue.federation import SiteSpec
from sites.catalogue.pacs import Export
from sites.catalogue.tables.cells import readable_lines
from sites.catalogue.tables.choice import choose_table
from sites.catalogue.tables.columns import Table, read_table
from sites.catalogue.tables.finder import FileFinder
from sites.catalogue.tables.rows import read_rows
from sites.catalogue.values.dates import parse_dates


@dataclass(frozen=True)
class SiteRow:
    cells: list[str]
    typed_date: str
    days: list[date]
    """All that the date can mean."""


def rows_of(cases: list[Case], spec: SiteSpec) -> tuple[Table | None, dict[str, SiteRow]]:
    """The site's table, unless it is class folders, and the row of each case by its `file`."""
    finder, unheard = FileFinder(spec.path), Listing()
    path = choose_table(spec, finder, unheard)
    if not path:
        return None, {}
    table = read_table(path, spec)
    rows = read_rows(table, spec, unheard)
    cells = {line.number: line.cells for line in readable_lines(table, (), spec)}
    days = parse_dates((row.date for row in rows if row.date), spec.date_order)
    export = Export(spec.path, unheard) if any(row.keys for row in rows) else None
    by_file: dict[str, SiteRow] = {}
    for row in rows:
        if export and row.keys:
            files = [file for series in export.series_of(row.keys) for file in series.files]
        else:
            files = [finder.find(row.case.file)]
        by_file |= dict.fromkeys(files, SiteRow(cells[row.line], row.date, days.get(row.date, [])))
    found = {}
    for case in cases:
        # A row may name the folder that a series was picked from.
        file = PurePosixPath(case.parts[0] if case.parts else case.file)
        for name in map(str, (file, *file.parents)):
            if name in by_file:
                found[case.file] = by_file[name]
                break
    return table, found
