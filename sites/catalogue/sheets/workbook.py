"""An XLSX workbook as its user sees it."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any

from sites.catalogue.sheets.lines import (
    DATE_CELL,
    HIDDEN_COLUMN,
    INVISIBLE,
    UNCALCULATED,
    Line,
    Sheet,
    refuse_rows,
    refuse_size,
)
from sites.catalogue.sheets.number_formats import shown
from sites.errors import DataError

_LAYOUT = re.compile(rb'mergeCell |<(?:\w+:)?(?:row|col) [^>]*hidden="(?:1|true)"')
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >]")
_STRUCK_OUT = "is struck out. Delete the row, or remove the line through it"


def read_workbook(path: Path) -> list[Sheet]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            refuse_size(path, sum(part.file_size for part in archive.infolist()))
            laid_out = has_formulas = stale = False
            for name in archive.namelist():
                if "worksheets/" in name:
                    xml = archive.read(name)
                    refuse_rows(path, xml.count(b"</row>"))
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
        raise DataError([problem]) from error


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
            if at in formulas and (_lacks_result(cell) or (stale and cell.value == 0)):
                text, doubt = "=", UNCALCULATED
            elif text and not doubt and place + 1 in hidden_columns:
                doubt = HIDDEN_COLUMN
            cells.append(text)
            if doubt:
                doubts[place] = doubt
        if any(cells):
            yield Line(number, cells, doubts, number in hidden_rows)


def _lacks_result(cell: Any) -> bool:
    """A result that is empty text is saved with its type."""
    return cell.value is None and cell.data_type == "n"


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
    return (str(value) if text is None else text).translate(INVISIBLE).strip(), doubt
