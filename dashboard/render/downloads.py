"""A table as a CSV file, with a column for each number that a cell shows."""

from dashboard.blocks import Cell, Count, Score, Size, Swatch, Table
from dashboard.wording import remark
from fedsim.io.spreadsheets import to_csv

_Plain = str | float | None


def table_csv(table: Table) -> bytes:
    rows = [
        [_parts(title, cell) for title, cell in zip(table.header, row, strict=True)]
        for row in table.rows
    ]
    # Two columns may share a title, as when a class is named like one of ours.
    columns = [
        (index, title)
        for index in range(len(table.header))
        for title in dict.fromkeys(title for row in rows for title in row[index])
    ]
    header = [*(title for _, title in columns), *table.about]
    cells = ([*(row[i].get(title) for i, title in columns), *table.about.values()] for row in rows)
    # Without the byte order mark Excel misreads names that are not ASCII.
    return to_csv(header, cells).encode("utf-8-sig")


def _parts(title: str, cell: Cell) -> dict[str, _Plain]:
    match cell:
        case None:
            return {}
        case Score():
            parts: dict[str, _Plain] = {title: cell.value}
            if cell.interval:
                parts[f"{title}: 95% from"], parts[f"{title}: 95% to"] = cell.interval
            return parts | ({f"{title}: note": remark(cell)} if remark(cell) else {})
        case Count():
            return {title: cell.number, f"{title}: note": cell.note}
        case Swatch():
            return {title: cell.name}
        case Size():
            return {f"{title} (bytes)": cell.bytes}
        case _:
            return {title: cell}
