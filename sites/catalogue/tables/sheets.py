"""CSV, TSV and XLSX files as rows of the text that their user sees."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from fedsim.text import read_text
from sites.catalogue.tables.number_formats import shown
from sites.errors import DataError

MAX_ROWS = 1_000_000
_MAX_BYTES = 1_000_000_000
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))

DATE_CELL = "is a date. If the spreadsheet made it one, format the column as text and type it again"
UNCALCULATED = "is a formula without a saved result. Open the workbook in a spreadsheet and save it"
HIDDEN_COLUMN = "is in a hidden column. Show the column, or delete it"

_DELIMITERS = ",;\t|"

_LAYOUT = re.compile(rb'mergeCell |<(?:\w+:)?(?:row|col) [^>]*hidden="(?:1|true)"')
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >]")
_STRUCK_OUT = "is struck out. Delete the row, or remove the line through it"


class Line(NamedTuple):
    number: int
    cells: list[str]
    doubts: Mapping[int, str] = MappingProxyType({})
    """By place: why a workbook's cell may not be what its user sees, and the remedy."""
    hidden: bool = False


class Sheet(NamedTuple):
    """A worksheet, or a text file as one delimiter would divide it."""

    name: str
    """Blank for a text file."""
    lines: Iterator[Line]
    """Without the empty ones."""


def read_sheets(path: Path, encoding: str | None, stating: str) -> list[Sheet]:
    """`stating` tells the user where an encoding is given."""
    _refuse_size(path, path.stat().st_size)
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PK\x03\x04" or path.suffix.lower() == ".xlsx":
        return _read_workbook(path)
    if start == b"\xd0\xcf\x11\xe0":
        raise DataError(f"{path} is an XLS workbook, which is not read. Save it as XLSX or CSV.")
    text = read_text(
        path,
        encoding,
        f"Save it as 'CSV UTF-8' or XLSX, or state its encoding {stating}: windows-1252 in Western "
        "Europe, windows-1250 in Central Europe, windows-1251 for Cyrillic, gbk for Chinese.",
    )
    _refuse_rows(path, text.count("\n"))
    csv.field_size_limit(_MAX_BYTES)  # A column that is not read may hold whole reports.
    lines = io.StringIO(text.translate(_INVISIBLE)).readlines()
    return [Sheet("", _delimited(path, lines, delimiter)) for delimiter in _DELIMITERS]


def _refuse_size(path: Path, size: int) -> None:
    if size > _MAX_BYTES:
        problem = f"{path} is over the limit of {_MAX_BYTES // 10**6:,} MB for a table."
        raise DataError(f"{problem} Remove the columns that are not needed, or divide the site.")


def _refuse_rows(path: Path, lines: int) -> None:
    if lines > MAX_ROWS + 1:
        problem = f"{path} has {lines:,} lines, over the limit of {MAX_ROWS:,} rows."
        raise DataError(f"{problem} Divide the site into several.")


def _delimited(path: Path, lines: list[str], delimiter: str) -> Iterator[Line]:
    done, width = 0, 0

    def fed() -> Iterator[str]:
        for index, line in enumerate(lines):
            is_ditto = index == done and _has_only_ditto_marks(line, delimiter, width)
            yield line.replace('"', "\u3003") if is_ditto else line

    reader = csv.reader(fed(), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if reader.line_num > done + 1:
                # A stray quotation mark would swallow the rows after it without a trace.
                record = [line.rstrip() for line in lines[done : reader.line_num]]
                list(csv.reader(record, delimiter=delimiter, skipinitialspace=True, strict=True))
            if any(cells := [_tidy(cell) for cell in cells]):
                width = len(cells)
                yield Line(done + 1, cells)
            done = reader.line_num
    except csv.Error as error:
        problem = f"{path}, line {done + 1}: a quotation mark is never closed. Close or remove it."
        raise DataError(problem) from error


def _has_only_ditto_marks(line: str, delimiter: str, width: int) -> bool:
    """Whether it is a whole row in which each quotation mark is a cell, as typed in an editor."""
    if '"' not in line:
        return False
    cells = [cell.strip() for cell in line.split(delimiter)]
    return len(cells) == width and cells.count('"') == line.count('"')


def _tidy(cell: str) -> str:
    cell = cell.strip()
    # ="007" is how an export keeps a spreadsheet from dropping the zeros.
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _read_workbook(path: Path) -> list[Sheet]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            _refuse_size(path, sum(part.file_size for part in archive.infolist()))
            laid_out = has_formulas = stale = False
            for name in archive.namelist():
                if "worksheets/" in name:
                    xml = archive.read(name)
                    _refuse_rows(path, xml.count(b"</row>"))
                    laid_out |= bool(_LAYOUT.search(xml))
                    has_formulas |= bool(_FORMULA.search(xml))
                elif name.endswith("workbook.xml"):
                    stale = b'fullCalcOnLoad="1"' in archive.read(name)
            with path.open("rb") as file:
                # The fast, read-only mode knows neither merged cells nor hidden rows.
                book = openpyxl.load_workbook(file, read_only=not laid_out, data_only=True)
                typed = openpyxl.load_workbook(file, read_only=True) if has_formulas else None
                sheets = []
                for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
                    formulas = _formulas(typed[sheet.title]) if typed else set()
                    lines = list(_lines(sheet, formulas, laid_out=laid_out, stale=stale))
                    sheets.append(Sheet(sheet.title, iter(lines)))
                return sheets
    except (DataError, PermissionError):
        raise
    except Exception as error:  # Damage surfaces as any error of the zip and XML parsers.
        problem = f"{path} is damaged, locked by a password, or no XLSX workbook. Save it again."
        raise DataError(problem) from error


def _formulas(sheet: Any) -> set[tuple[int, int]]:
    sheet.reset_dimensions()
    return {(c.row, c.column) for row in sheet.iter_rows() for c in row if c.data_type == "f"}


def _lines(
    sheet: Any, formulas: set[tuple[int, int]], *, laid_out: bool, stale: bool
) -> Iterator[Line]:
    """`stale` says that a program wrote the workbook, and put 0 where it calculated nothing."""
    merged: dict[tuple[int, int], tuple[int, int]] = {}
    hidden_rows, hidden_columns = set(), set()
    if laid_out:
        for area in sheet.merged_cells.ranges:
            merged |= dict.fromkeys(area.left, area.left[0])
        hidden_rows = {number for number, row in sheet.row_dimensions.items() if row.hidden}
        spans = [span for span in sheet.column_dimensions.values() if span.hidden]
        hidden_columns = {column for span in spans for column in range(span.min, span.max + 1)}
    else:
        sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    for number, row in enumerate(sheet.iter_rows(), start=1):
        cells, doubts = [], {}
        for place, own in enumerate(row):
            at = merged.get((number, place + 1), (number, place + 1))
            cell = own if at[0] == number else sheet.cell(*at)
            text, doubt = _read(cell)
            # A result that is empty text is saved with its type.
            lacks_result = cell.value is None and cell.data_type == "n"
            if at in formulas and (lacks_result or (stale and cell.value == 0)):
                text, doubt = "=", UNCALCULATED
            elif text and not doubt and place + 1 in hidden_columns:
                doubt = HIDDEN_COLUMN
            cells.append(text)
            if doubt:
                doubts[place] = doubt
        if any(cells):
            yield Line(number, cells, doubts, number in hidden_rows)


def _read(cell: Any) -> tuple[str, str]:
    """The text, and a doubt about it."""
    if (value := cell.value) is None:
        return "", ""
    doubt = _STRUCK_OUT if cell.font and cell.font.strike else ""
    if isinstance(value, date | time | timedelta):
        return value.isoformat()[:10] if isinstance(value, date) else str(value), doubt or DATE_CELL
    text = shown(value, cell.number_format or "General")
    if text is None:
        doubt = f"has the format {cell.number_format}, which is not read. Save the sheet as CSV"
    return (str(value) if text is None else text).translate(_INVISIBLE).strip(), doubt
