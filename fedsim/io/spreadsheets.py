"""CSV in which a user's text stays text when a spreadsheet opens it."""

import csv
import io
from collections.abc import Iterable, Sequence

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    """Text that could be run as a formula gets an apostrophe before it. None is an empty cell."""
    text = io.StringIO()
    # Quotes around all text, because some spreadsheets also split cells at semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_inert, row) for row in (header, *rows))
    return text.getvalue()


def _inert(cell: str | float | None) -> str | float | None:
    if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell
