"""ROC and calibration curves."""

from collections.abc import Mapping, Sequence

import altair as alt

from dashboard.blocks import Drawing
from dashboard.charts.common import INK, LINES, Row, breadth, chart_of, diagonal, folded

_HEIGHT = 380
# None is a hospital's colour. With the dashes they tell twelve diagnoses apart.
_COLOURS = [INK, "#009988", "#9977DD"]
_DASHES = [[1, 0], [7, 3], [2, 2], [8, 3, 2, 3]]


def roc_curves(curves: Mapping[str, Sequence[Sequence[float]]]) -> Drawing:
    rows: list[Row] = [
        {"diagnosis": folded(name, 30), "x": x, "y": y, "step": step}
        for name, points in curves.items()
        for step, (x, y) in enumerate(points)
    ]
    legend = alt.Legend(
        title=None,
        orient="bottom",
        columns=2 if breadth(row["diagnosis"] for row in rows) < 90 else 1,
        symbolType="stroke",
        symbolSize=400,
        labelExpr=LINES,
        labelLimit=0,
    )
    lines = (
        chart_of(rows)
        .mark_line(strokeWidth=2)
        .encode(
            _share(alt.X, "x", "1 \N{MINUS SIGN} specificity"),
            _share(alt.Y, "y", "Sensitivity"),
            alt.Color("diagnosis:N", legend=legend).scale(range=_COLOURS),
            alt.StrokeDash("diagnosis:N", legend=legend).scale(range=_DASHES),
            order="step:Q",
            tooltip=alt.Tooltip("diagnosis:N", title="Diagnosis"),
        )
    )
    return alt.layer(lines, diagonal(), height=_HEIGHT)


def calibration_curve(bins: Sequence[Row]) -> Drawing:
    rows = [{"x": each["confidence"], "y": each["accuracy"], "n": each["n"]} for each in bins]
    dots = (
        chart_of(rows)
        .mark_circle(color=INK, opacity=0.7)
        .encode(
            _share(alt.X, "x", "How sure the model was"),
            _share(alt.Y, "y", "How often it was right"),
            alt.Size("n:Q", title="Cases")
            .scale(range=[0, 400])
            .legend(orient="bottom", tickCount=3, titleOrient="left"),
            tooltip=[
                alt.Tooltip("x:Q", title="How sure", format=".0%"),
                alt.Tooltip("y:Q", title="How often right", format=".0%"),
                alt.Tooltip("n:Q", title="Cases"),
            ],
        )
    )
    return alt.layer(dots, diagonal(), height=_HEIGHT)


def _share(channel: type[alt.X] | type[alt.Y], field: str, title: str) -> alt.X | alt.Y:
    axis = alt.Axis(format=".0%", tickCount=5, grid=True)
    return channel(f"{field}:Q", title=title, scale=alt.Scale(domain=[0, 1]), axis=axis)
