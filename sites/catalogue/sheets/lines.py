"""What every kind of table file is read into, and how large one may be."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from sites.errors import DataError

MAX_ROWS = 1_000_000
MAX_BYTES = 1_000_000_000
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))

DATE_CELL = "is a date. If the spreadsheet made it one, format the column as text and type it again"
UNCALCULATED = "is a formula without a saved result. Open the workbook in a spreadsheet and save it"
HIDDEN_COLUMN = "is in a hidden column. Show the column, or delete it"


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


def refuse_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        problem = f"{path} is over the limit of {MAX_BYTES // 10**6:,} MB for a table."
        raise DataError([f"{problem} Remove the columns that are not needed, or divide the site."])


def refuse_rows(path: Path, lines: int) -> None:
    if lines > MAX_ROWS + 1:
        problem = f"{path} has {lines:,} lines, over the limit of {MAX_ROWS:,} rows."
        raise DataError([f"{problem} Divide the site into several."])
