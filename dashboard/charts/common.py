"""What several charts share."""

from collections.abc import Iterable, Mapping, Sequence
from textwrap import wrap
from typing import Any

import altair as alt
import pandas as pd

Row = Mapping[str, Any]

GREY = "#888888"
INK = "currentColor"
"""The page's text colour, whichever the theme."""
LETTER, LINE = 6.5, 14
"""About a label's width for each letter and height for each line, in pixels."""
NARROWEST = 600
"""A chart of all turns is never drawn narrower: on a small screen it scrolls. See screen.html."""
LINES = r"split(datum.value, '\n')"

_PANEL_COLUMNS, _PANEL_WIDTH = 4, 135
_UNCUT: Row = {"labelOverlap": False, "labelFlush": False, "labelLimit": 0, "maxExtent": 1000}


def chart_of(rows: Sequence[Row]) -> alt.Chart:
    return alt.Chart(pd.DataFrame(rows))


def folded(label: str, letters: int) -> str:
    """Names are folded and never cut, because two may differ only in their ends."""
    return "\n".join(part for line in label.split("\n") for part in wrap(line, letters))


def breadth(labels: Iterable[str]) -> float:
    """Of the longest line, in pixels."""
    return LETTER * max((len(line) for label in labels for line in label.split("\n")), default=0)


def name_axis(labels: Sequence[str], slant: bool) -> alt.Axis:
    """Labels side by side. Slanted, each is put on one line."""
    return alt.Axis(
        labelAngle=(-45 if len(labels) <= 15 and breadth(labels) < 150 else -90) if slant else 0,
        labelExpr=r"replace(datum.value, regexp('\n', 'g'), ', ')" if slant else LINES,
        **_UNCUT,
    )


def side_axis() -> alt.Axis:
    """Labels one below another, each of any number of lines."""
    centred = alt.ExprRef(f"{-LINE / 2} * (length({LINES}) - 1)")
    return alt.Axis(labelExpr=LINES, labelOffset=centred, labelLineHeight=LINE, **_UNCUT)


def diagonal() -> alt.Chart:
    ends = chart_of([{"x": 0, "y": 0}, {"x": 1, "y": 1}])
    line: alt.Chart = ends.mark_line(color=GREY, strokeDash=[3, 3], strokeWidth=1)
    return line.encode(x="x:Q", y="y:Q")


def panels(layers: Sequence[alt.Chart], rows: Sequence[Row]) -> alt.FacetChart:
    """One for each `hospital`, by its `place` from 0."""
    header = alt.Header(labelExpr=LINES, labelFontSize=12, labelColor=INK, labelPadding=2)
    facet = alt.Facet(
        "panel:N", title=None, header=header, sort=alt.EncodingSortField("place", op="min")
    )
    columns = min(len({row["hospital"] for row in rows}), _PANEL_COLUMNS)
    width = min(2 * _PANEL_WIDTH, _PANEL_WIDTH * _PANEL_COLUMNS // columns)
    data = pd.DataFrame(rows)
    titles = (f"{row['place'] + 1}. {row['hospital']}" for row in rows)
    data["panel"] = [folded(title, int(width / LETTER)) for title in titles]
    panel = alt.LayerChart(data=data, layer=list(layers), width=width, height=120)
    return panel.facet(facet, columns=columns, spacing=14)
