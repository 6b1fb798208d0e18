"""Repeated runs, with their mean and spread."""

from collections.abc import Sequence
from typing import NamedTuple

import altair as alt

from dashboard.blocks import Drawing
from dashboard.charts.common import GREY, INK, LINE, Row, chart_of, folded, side_axis


class Repeats(NamedTuple):
    title: str
    values: Sequence[float]
    mean: float | None
    deviation: float | None


def spread_chart(groups: Sequence[Repeats], title: str, own: str | None) -> Drawing:
    """The best comes first. The group called `own` stands out."""
    means: list[Row] = []
    runs: list[Row] = []
    for name, values, mean, deviation in sorted(groups, key=lambda group: -(group.mean or 0)):
        if mean is not None:
            mark = " (with this run)" if values[1:] else " (this run)"
            row = {"group": folded(name + mark * (name == own), 40)}
            row |= {"colour": INK if name == own else GREY}
            span = {"low": mean - (deviation or 0), "high": mean + (deviation or 0)}
            means.append({**row, **span, "score": mean})
            runs += [{**means[-1], "score": value} for value in values]
    # At least six points wide, or a trifle would fill the chart.
    ends = [row[key] for row in (*means, *runs) for key in ("score", "low", "high")]
    domain = [max(0, min(ends, default=0) - 0.03), min(1, max(ends, default=1) + 0.03)]
    scale = alt.Scale(domain=domain, zero=False)
    x = alt.X("score:Q", title=None, scale=scale).axis(format="%", grid=True, tickCount=6)
    y = alt.Y("group:N", title=None).scale(domain=[row["group"] for row in means])
    y = y.axis(side_axis())
    lines = max((row["group"].count("\n") for row in means), default=0)
    colour = alt.Color("colour:N", scale=None)
    tooltip = [
        alt.Tooltip("group:N", title="Method"),
        alt.Tooltip("score:Q", title=title, format=".1%"),
    ]
    centres = chart_of(means).encode(x, y, colour, tooltip=tooltip)
    return alt.layer(
        centres.mark_rule(strokeWidth=2).encode(
            alt.X("low:Q", title=None, scale=scale), x2="high:Q"
        ),
        chart_of(runs).mark_circle(size=40, opacity=0.6).encode(x, y, colour, tooltip=tooltip),
        centres.mark_circle(size=200, opacity=1),
        height=(36 + LINE * lines) * len(means),
        autosize=alt.AutoSizeParams(type="fit-x", contains="padding"),
    )
