"""Heat maps."""

from collections.abc import Sequence
from typing import NamedTuple

import altair as alt

from dashboard.blocks import Drawing
from dashboard.charts.common import chart_of, name_axis

_LIGHT, _DARK = "#e8f0f8", "#1c4a80"
_MOST_WITH_NUMBERS = 14
# In pixels.
_LETTER = 6.5
_ROOM = 680
_LABEL = 200


class Square(NamedTuple):
    row: str
    column: str
    shade: float
    text: str
    detail: str = ""
    small: bool = False


def grid(
    squares: Sequence[Square],
    down: str,
    across: str,
    title: str,
    legend: str | None = None,
    columns: Sequence[str] = (),
) -> Drawing:
    """Rows, and by default columns, come in the squares' order.

    `legend` is the shades' number format. Without it they are shares, from 0 to 1.
    """
    rows = list(dict.fromkeys(square.row for square in squares))
    columns = list(columns or dict.fromkeys(square.column for square in squares))
    shades = [square.shade for square in squares]
    low, high = (min(shades), max(shades)) if legend else (0, 1)
    low = low if low < high else min(0, high - 1)
    needed = _LETTER * max(len(line) for column in columns for line in column.split("\n")) + 10
    slant = needed * len(columns) > _ROOM
    width = min(_ROOM / len(columns), 80 if slant else max(80, needed))
    height = int(min(40, max(16, 440 / len(rows))))

    sideways = alt.Axis(
        labelExpr=r"replace(datum.value, '\n', ', ')",
        labelOverlap=False,
        labelFlush=False,
        labelLimit=_LABEL,
    )
    base = chart_of([s._asdict() | {"detail": s.detail or s.text} for s in squares]).encode(
        alt.X("column:N", title=across, axis=name_axis(columns, slant)).scale(
            domain=columns, paddingInner=2 / width
        ),
        alt.Y("row:N", title=down, axis=sideways).scale(domain=rows, paddingInner=2 / height),
        tooltip=[
            alt.Tooltip("row:N", title=down),
            alt.Tooltip("column:N", title=across),
            alt.Tooltip("detail:N", title=title),
        ],
    )
    numbered = len(columns) <= _MOST_WITH_NUMBERS
    key = alt.Legend(title=title, format=legend) if legend and not numbered else None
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
    margins = min(_LABEL, _LETTER * max(map(len, rows))) + (160 if key else 60)
    return alt.layer(
        *layers,
        width=int(width * len(columns) + margins),
        height=height * len(rows),
        autosize=alt.AutoSizeParams(type="fit-x", contains="padding"),
    )
