"""Heat maps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import altair as alt

from dashboard.blocks import Drawing
from dashboard.charts.common import LINE, breadth, chart_of, folded, name_axis, side_axis

_LIGHT, _DARK = "#e8f0f8", "#1c4a80"
_MOST_WITH_NUMBERS = 13
_ROOM = 540
"""In pixels."""
_LETTERS_DOWN, _LETTERS_ACROSS = 30, 18


class Square(NamedTuple):
    row: str
    column: str
    shade: float
    text: str
    detail: str = ""
    small: bool = False


def count_grid(
    rows: Mapping[str, Sequence[int]], columns: Sequence[str], down: str, across: str, title: str
) -> Drawing:
    """Each count is shaded by its share of its row. A row with none is left out."""
    squares = [
        Square(name, column, count / sum(row), f"{count:,}")
        for name, row in rows.items()
        for column, count in zip(columns, row, strict=True)
        if any(row)
    ]
    return grid(squares, down, across, title)


def grid(
    squares: Sequence[Square],
    down: str,
    across: str,
    title: str,
    legend: str | None = None,
    columns: Sequence[str] = (),
    span: tuple[float, float] | None = None,
) -> Drawing:
    """Rows, and by default columns, come in the squares' order.

    `legend` is the shades' number format, and `span` their scale, by default from the least to the
    greatest. Without a legend they are shares, from 0 to 1. The chart keeps its size on any screen.
    """
    columns = list(columns or dict.fromkeys(square.column for square in squares))
    needed = breadth(folded(column, _LETTERS_ACROSS) for column in columns) + 8
    slant = needed * len(columns) > _ROOM
    width = max(16, min(_ROOM / len(columns), 80 if slant else max(80, needed)))
    titles = {column: column if slant else folded(column, _LETTERS_ACROSS) for column in columns}
    columns = list(titles.values())
    squares = [
        s._replace(row=folded(s.row.replace("\n", ", "), _LETTERS_DOWN), column=titles[s.column])
        for s in squares
    ]
    rows = list(dict.fromkeys(square.row for square in squares))
    shades = [square.shade for square in squares]
    low, high = span or ((min(shades), max(shades)) if legend else (0, 1))
    low = low if low < high else min(0, high - 1)
    lines = 1 + max(row.count("\n") for row in rows)
    height = int(max(LINE * lines + 2, min(40, 440 / len(rows))))

    base = chart_of([s._asdict() | {"detail": s.detail or s.text} for s in squares]).encode(
        alt.X("column:N", title=across, axis=name_axis(columns, slant)).scale(
            domain=columns, paddingInner=2 / width
        ),
        alt.Y("row:N", title=down, axis=side_axis()).scale(domain=rows, paddingInner=2 / height),
        tooltip=[
            alt.Tooltip("row:N", title=down),
            alt.Tooltip("column:N", title=across),
            alt.Tooltip("detail:N", title=title),
        ],
    )
    numbered = len(columns) <= _MOST_WITH_NUMBERS
    key = alt.Legend(title=title, format=legend, orient="top", titleLimit=0) if legend else None
    shade = alt.Color("shade:Q", legend=key)
    shaded = base.encode(shade.scale(domain=[low, high], range=[_LIGHT, _DARK], interpolate="lab"))
    layers = [
        shaded.transform_filter("!datum.small").mark_rect(),
        shaded.transform_filter("datum.small").mark_rect(
            width=alt.RelativeBandSize(0.75 if numbered else 0.45), height=alt.RelativeBandSize(0.5)
        ),
    ]
    if numbered:
        on_dark = alt.when(alt.datum.shade > low + 0.65 * (high - low))
        ink = on_dark.then(alt.value("white")).otherwise(alt.value("black"))
        layers.append(base.mark_text(fontSize=12).encode(text="text:N", color=ink))
    return alt.layer(
        *layers,
        width=int(width * len(columns)),
        height=height * len(rows),
        autosize=alt.AutoSizeParams(type="pad", contains="padding"),
    )
