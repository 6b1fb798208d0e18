"""A table's file as rows of text."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from fedsim.text import read_text
from sites.catalogue.sheets.lines import INVISIBLE, MAX_BYTES, Line, Sheet, refuse_rows, refuse_size
from sites.catalogue.sheets.workbook import read_workbook
from sites.errors import DataError

_DELIMITERS = ",;\t|"


def read_sheets(path: Path, encoding: str | None, stating: str) -> list[Sheet]:
    """`stating` tells the user where an encoding is given."""
    refuse_size(path, path.stat().st_size)
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PK\x03\x04" or path.suffix.lower() == ".xlsx":
        return read_workbook(path)
    if start == b"\xd0\xcf\x11\xe0":
        raise DataError([f"{path} is an XLS workbook, which is not read. Save it as XLSX or CSV."])
    text = read_text(
        path,
        encoding,
        f"Save it as 'CSV UTF-8' or XLSX, or state its encoding {stating}: windows-1252 in Western "
        "Europe, windows-1250 in Central Europe, windows-1251 for Cyrillic, gbk for Chinese.",
    )
    refuse_rows(path, text.count("\n"))
    csv.field_size_limit(MAX_BYTES)  # A column that is not read may hold whole reports.
    lines = io.StringIO(text.translate(INVISIBLE)).readlines()
    return [Sheet("", _delimited(path, lines, delimiter)) for delimiter in _DELIMITERS]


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
        raise DataError([problem]) from error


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
