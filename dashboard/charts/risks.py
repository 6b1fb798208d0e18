"""Reliability plots and decision curves, a panel for each outcome."""

from collections.abc import Mapping, Sequence

import altair as alt
import pandas as pd

from dashboard.blocks import Drawing
from dashboard.charts.common import GREY, INK, LETTER, LINES, Row, folded

_MODEL, _ALL, _NONE = "The model", "Acting on all", "Acting on none"
_COLOUR = "#009988"
_COLUMNS, _ROOM, _WIDEST = 3, 570, 285
_BELOW = 0.25
"""How far a decision curve's axis reaches below 0, as a share of its height above."""


def reliability_plots(outcomes: Mapping[str, Sequence[Row]]) -> Drawing:
    rows: list[Row] = []
    for title, groups in outcomes.items():
        rows += [{"outcome": title, "ideal": end} for end in (0, 1)]
        rows += [
            {"outcome": title, "low": each["interval"][0], "high": each["interval"][1]}
            | {key: each[key] for key in ("n", "expected", "observed")}
            for each in groups
        ]
    scale, axis = alt.Scale(domain=[0, 1]), alt.Axis(format=".0%", tickCount=4)
    x = alt.X("expected:Q", title="The model's risk", scale=scale, axis=axis)
    y = alt.Y("observed:Q", title="How many had it", scale=scale, axis=axis)
    tooltip = [
        alt.Tooltip("expected:Q", title="The model's risk", format=".1%"),
        alt.Tooltip("observed:Q", title="How many had it", format=".1%"),
        alt.Tooltip("n:Q", title="Among"),
    ]
    dots = alt.Chart().transform_filter("isValid(datum.n)").encode(x)
    ideal = alt.Chart().transform_filter("isValid(datum.ideal)")
    layers = [
        dots.mark_circle(color=_COLOUR, size=60, opacity=1).encode(y, tooltip=tooltip),
        dots.mark_rule(color=_COLOUR).encode(y="low:Q", y2="high:Q"),
        ideal.mark_line(color=GREY, strokeDash=[3, 3], strokeWidth=1).encode(
            x="ideal:Q", y="ideal:Q"
        ),
    ]
    return _panels(layers, rows, 0.85)


def decision_curves(outcomes: Mapping[str, Sequence[Row]]) -> Drawing:
    rows = [row for title, points in outcomes.items() for row in _curves(title, points)]
    x = alt.X("threshold:Q", title="The risk from which one acts").axis(format=".0%", tickCount=4)
    y = alt.Y("benefit:Q", title="Net benefit per 100").axis(tickCount=5).scale(nice=False)
    legend = alt.Legend(title=None, orient="top", symbolType="stroke", symbolSize=400)
    names = [_MODEL, _ALL, _NONE]
    lines = alt.Chart().encode(
        x,
        y,
        alt.Color("line:N", legend=legend).scale(domain=names, range=[_COLOUR, INK, GREY]),
        alt.StrokeDash("line:N", legend=legend).scale(domain=names, range=[[1, 0], [6, 3], [2, 2]]),
    )
    tooltip = [
        alt.Tooltip("threshold:Q", title="Threshold", format=".0%"),
        alt.Tooltip("benefit:Q", title="Net benefit per 100", format=".1f"),
    ]
    own = alt.Chart().transform_filter(alt.datum.line == _MODEL).encode(x)
    layers = [
        lines.mark_line(strokeWidth=2),
        own.mark_area(color=_COLOUR, opacity=0.18).encode(y="low:Q", y2="high:Q"),
        *(
            own.mark_line(color=_COLOUR, strokeWidth=0.6).encode(y=f"{end}:Q")
            for end in ("least", "most")
        ),
        own.transform_filter("datum.shown")
        .mark_circle(color=_COLOUR, size=18, opacity=1)
        .encode(y, tooltip=tooltip),
    ]
    chart: Drawing = _panels(layers, rows, 0.7).resolve_scale(y="independent")
    return chart


def _curves(title: str, points: Sequence[Row]) -> list[Row]:
    """Acting on all falls far below 0. So each line ends where it leaves the chart."""
    bottom = -_BELOW * max(0.02, *(max(each["model"], each["treat_all"]) for each in points))

    rows: list[Row] = []
    for line, key in ((_MODEL, "model"), (_ALL, "treat_all"), (_NONE, "")):
        values = [each.get(key, 0.0) for each in points]
        for place, (point, value) in enumerate(zip(points, values, strict=True)):
            row = {"outcome": title, "line": line, "threshold": point["threshold"]}
            for side, end in zip(("low", "high"), point["interval"] or (), strict=False):
                row[side] = 100 * max(end, bottom)
            for side, end in zip(("least", "most"), point.get("between", ()), strict=False):
                row[side] = 100 * end if end >= bottom else None
            if value < bottom and place and values[place - 1] >= bottom:
                start, gone = points[place - 1]["threshold"], values[place - 1] - bottom
                at = start + (point["threshold"] - start) * gone / (values[place - 1] - value)
                rows.append(row | {"threshold": at, "benefit": 100 * bottom, "shown": False})
            inside = value >= bottom
            rows.append(row | {"benefit": 100 * value if inside else None, "shown": inside})
    return rows


def _panels(layers: Sequence[alt.Chart], rows: Sequence[Row], height: float) -> alt.FacetChart:
    """`height` is a share of a panel's width."""
    titles = list(dict.fromkeys(row["outcome"] for row in rows))
    columns = 2 if len(titles) == 4 else min(len(titles), _COLUMNS)
    width = min(_WIDEST, _ROOM // columns)
    data = pd.DataFrame(rows)
    data["place"] = [titles.index(row["outcome"]) for row in rows]
    data["panel"] = [folded(row["outcome"], int(width / LETTER)) for row in rows]
    header = alt.Header(labelExpr=LINES, labelFontSize=12, labelColor=INK, labelPadding=4)
    facet = alt.Facet(
        "panel:N", title=None, header=header, sort=alt.EncodingSortField("place", op="min")
    )
    panel = alt.LayerChart(data=data, layer=list(layers), width=width, height=int(width * height))
    # A shared axis would also stand under the gap in a last row.
    chart: alt.FacetChart = panel.facet(facet, columns=columns, spacing=18).resolve_axis(
        x="independent"
    )
    return chart
