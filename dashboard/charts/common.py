"""What several charts share."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt
import pandas as pd

from dashboard.colours import GREY

Row = Mapping[str, Any]

PANEL_COLUMNS = 5
PANEL_WIDTH = 140
_ROOM_IN_LETTERS = 130
"""About how many letters fit side by side under a chart."""


def chart_of(rows: Sequence[Row]) -> alt.Chart:
    return alt.Chart(pd.DataFrame(rows))


def slanted(labels: Sequence[str]) -> bool:
    longest = max((len(line) for label in labels for line in label.split("\n")), default=0)
    return (longest + 1) * len(labels) > _ROOM_IN_LETTERS


def name_axis(labels: Sequence[str], slant: bool, **more: Any) -> alt.Axis:
    """Labels of one or two lines. Slanted, each is put on one line."""
    return alt.Axis(
        labelAngle=(-45 if len(labels) <= 15 else -90) if slant else 0,
        labelExpr=r"replace(datum.value, '\n', ', ')" if slant else r"split(datum.value, '\n')",
        labelOverlap=False,
        labelLimit=190,
        **more,
    )


def diagonal() -> alt.Chart:
    ends = chart_of([{"x": 0, "y": 0}, {"x": 1, "y": 1}])
    line: alt.Chart = ends.mark_line(color=GREY, strokeDash=[3, 3], strokeWidth=1)
    return line.encode(x="x:Q", y="y:Q")


def panels(layers: Sequence[alt.Chart], rows: Sequence[Row]) -> alt.FacetChart:
    """One for each `hospital`, by its `place` from 0. The number tells cut names apart."""
    header = alt.Header(
        labelLimit=PANEL_WIDTH, labelFontSize=12, labelColor="currentColor", labelPadding=2
    )
    facet = alt.Facet(
        "panel:N", title=None, header=header, sort=alt.EncodingSortField("place", op="min")
    )
    columns = min(len({row["hospital"] for row in rows}), PANEL_COLUMNS)
    width = min(2 * PANEL_WIDTH, PANEL_WIDTH * PANEL_COLUMNS // columns)
    panel = alt.LayerChart(data=pd.DataFrame(rows), layer=list(layers), width=width, height=120)
    chart = panel.facet(facet, columns=columns, spacing=14)
    return chart.transform_calculate(panel="datum.place + 1 + '. ' + datum.hospital")
