"""Blocks as HTML, charts as SVG, tables as CSV. Templates escape all, so names stay text."""

from base64 import b64encode

import altair as alt
import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.filesize import decimal

from dashboard.blocks import Cell, Count, Drawing, Score, Size, Swatch, Table, Written
from dashboard.wording import amount, bounds, remark, stamps
from fedsim.io.spreadsheets import to_csv

_Plain = str | float | None
_THEME = {
    "font": "Liberation Sans, Arial, sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 12, "titleFontSize": 13, "titleFontWeight": 400, "domain": False},
    "axisBand": {"ticks": False, "labelPadding": 6},
    "legend": {"labelFontSize": 12, "titleFontSize": 12, "titleFontWeight": 400},
}


def markup(part: Written | Score | Count | Swatch | Size) -> str:
    """By the macro that has the name of its class."""
    macros = TEMPLATES.get_template("blocks.html").module
    html: str = getattr(macros, type(part).__name__)(part)
    return html


def svg_address(chart: Drawing, width: int) -> str:
    """One that holds the picture itself."""
    with alt.data_transformers.enable("default", max_rows=None):
        spec = chart.to_dict(validate=False) | {"config": _THEME}
    if "facet" not in spec:
        spec = {"width": width, "autosize": {"type": "fit", "contains": "padding"}} | spec
    svg = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])
    return f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"


TEMPLATES = Environment(
    loader=PackageLoader("dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
for each in (amount, bounds, decimal, markup, remark, stamps, svg_address):
    TEMPLATES.filters[each.__name__] = each


def table_csv(table: Table) -> bytes:
    """With a column for each number that a cell shows."""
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
            note = ", ".join(filter(None, ["estimated" * cell.estimated, cell.note]))
            return {title: cell.number, f"{title}: note": note}
        case Swatch():
            return {title: cell.name}
        case Size():
            return {f"{title} (bytes)": cell.bytes}
        case _:
            return {title: cell}
