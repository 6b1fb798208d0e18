"""A publisher's table, by the names of its columns."""

from collections.abc import Iterator, Mapping
from itertools import islice, zip_longest
from pathlib import Path

from fedsim.errors import InputError, first_few
from sites.catalogue.sheets.lines import UNCALCULATED, Line
from sites.catalogue.sheets.reading import read_sheets
from sites.catalogue.values.labels import is_blank
from sites.importers.download import Download

_HEADER_WITHIN = 100


def read_rows(download: Download, path: Path, *needed: str) -> list[dict[str, str]]:
    """The rows below the header that has the `needed` columns. Names are in lower case."""
    header, *rows = read_grid(download, path, *needed)
    return [dict(zip_longest(header, row[: len(header)], fillvalue="")) for row in rows]


def read_grid(download: Download, path: Path, *needed: str) -> list[list[str]]:
    """The first row with several cells, the `needed` among them, and the rows below it."""
    widest: list[str] = []
    for sheet in read_sheets(path, download.encoding, "with --encoding"):
        for line in _top(sheet.lines):
            header = [" ".join(cell.lower().split()) for cell in line.cells]
            if sum(map(bool, header)) > 1 and set(needed) <= set(header):
                return [header, *(_cells(path, below) for below in sheet.lines)]
            widest = max(widest, header, key=len)
    lacking = [name for name in needed if name not in widest] or ["of labels"]
    raise InputError(
        f"{path} has no column {', '.join(lacking)}, only: "
        f"{first_few(filter(None, widest), 15)[:300] or 'none'}. Use the table as it was published."
    )


def pick(row: Mapping[str, str], **columns: str) -> dict[str, str]:
    """Optional cells under new names."""
    cells = {name: row.get(column, "") for name, column in columns.items()}
    return {name: "" if is_blank(cell) else cell for name, cell in cells.items()}


def _cells(path: Path, line: Line) -> list[str]:
    if UNCALCULATED in line.doubts.values():
        raise InputError(f"{path}, line {line.number}: a cell {UNCALCULATED}.")
    return line.cells


def _top(lines: Iterator[Line]) -> Iterator[Line]:
    try:
        yield from islice(lines, _HEADER_WITHIN)
    except InputError:
        # Under the wrong delimiter, quotation marks need not pair up.
        return
