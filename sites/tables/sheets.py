"""A table's file as rows of text."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from sites.errors import DataError

MAX_ROWS = 1_000_000
MAX_BYTES = 1_000_000_000

_DELIMITERS = ",;\t|"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))


class Line(NamedTuple):
    number: int
    cells: list[str]


class Sheet(NamedTuple):
    """A worksheet, or a text file as one delimiter would divide it."""

    name: str
    """Blank for a text file."""
    lines: Iterator[Line]
    """Without the empty ones."""


def read_sheets(path: Path) -> list[Sheet]:
    _refuse_size(path, path.stat().st_size)
    data = path.read_bytes()
    if data.startswith(b"PK\x03\x04") or path.suffix.lower() == ".xlsx":
        return _worksheets(path, data)
    _refuse_rows(path, max(data.count(b"\n"), data.count(b"\r")))
    encodings = ["utf_8", "utf_16", "cp1252"]
    best = from_bytes(data, cp_isolation=encodings, threshold=99, preemptive_behaviour=False).best()
    if best is None or "\0" in (text := str(best)):
        raise DataError([f"{path} is not a table that can be read. Save it as CSV UTF-8 or XLSX."])
    lines = io.StringIO(text.translate(_INVISIBLE), newline=None).readlines()
    return [Sheet("", _delimited(path, lines, delimiter)) for delimiter in _DELIMITERS]


def _delimited(path: Path, lines: list[str], delimiter: str) -> Iterator[Line]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    done = 0
    try:
        for cells in reader:
            if reader.line_num > done + 1:
                # A stray quotation mark would swallow the rows after it without a trace.
                record = [line.rstrip() for line in lines[done : reader.line_num]]
                list(csv.reader(record, delimiter=delimiter, skipinitialspace=True, strict=True))
            if any(cells := [_tidy(cell) for cell in cells]):
                yield Line(done + 1, cells)
            done = reader.line_num
    except csv.Error as error:
        problem = f"{path}, line {done + 1}: a quotation mark is never closed. Close or remove it."
        raise DataError([problem]) from error


def _tidy(cell: str) -> str:
    cell = cell.strip()
    # ="007" is how an export keeps a spreadsheet from dropping the zeros.
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _worksheets(path: Path, data: bytes) -> list[Sheet]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, warnings.catch_warnings(action="ignore"):
            _refuse_size(path, sum(part.file_size for part in archive.infolist()))
            merged = False
            for name in archive.namelist():
                if "worksheets/" in name:
                    xml = archive.read(name)
                    _refuse_rows(path, xml.count(b"</row>"))
                    merged |= b"mergeCell " in xml
            # The fast, read-only mode does not know of merged cells.
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=not merged, data_only=True)
            shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            return [Sheet(sheet.title, iter(_worksheet(sheet, merged))) for sheet in shown]
    except DataError:
        raise
    except Exception as error:  # Damage surfaces as any error of the zip and XML parsers.
        problem = f"{path} is damaged, locked by a password, or no XLSX workbook. Save it again."
        raise DataError([problem]) from error


def _worksheet(sheet: Any, merged: bool) -> list[Line]:
    if not merged:
        sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    rows = [[_cell_text(cell) for cell in row] for row in sheet.iter_rows()]
    for area in sheet.merged_cells.ranges if merged else ():
        for row in rows[area.min_row : area.max_row]:
            row[area.min_col - 1] = rows[area.min_row - 1][area.min_col - 1]
    return [Line(number, cells) for number, cells in enumerate(rows, start=1) if any(cells)]


def _cell_text(cell: Any) -> str:
    """As the spreadsheet shows it: 7 in the format 000 is 007."""
    value = cell.value
    if isinstance(value, date):
        return value.isoformat()[:10]
    if type(value) in (int, float) and value % 1 == 0:
        width = len(cell.number_format) if re.fullmatch("0+", cell.number_format or "") else 0
        return str(int(value)).zfill(width)
    return "" if value is None else str(value).translate(_INVISIBLE).strip()


def _refuse_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        problem = f"{path} is over the limit of {MAX_BYTES // 10**6:,} MB for a table."
        raise DataError([f"{problem} Remove the columns that are not needed, or divide the site."])


def _refuse_rows(path: Path, lines: int) -> None:
    if lines > MAX_ROWS + 1:
        problem = f"{path} has {lines:,} lines, over the limit of {MAX_ROWS:,} rows."
        raise DataError([f"{problem} Divide the site into several."])
