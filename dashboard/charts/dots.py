"""Repeated runs, with their mean and spread."""

from collections.abc import Mapping, Sequence

import altair as alt

from dashboard.blocks import Drawing
from dashboard.charts.common import GREY, INK, LINE, Row, chart_of, folded, side_axis
from fedsim.metrics.comparison import spread


def spread_chart(groups: Mapping[str, Sequence[float]], title: str, own: str | None) -> Drawing:
    """The best comes first. The group called `own` stands out."""
    means: list[Row] = []
    runs: list[Row] = []
    for name, values in sorted(groups.items(), key=lambda group: -(spread(group[1]).mean or 0)):
        mean, deviation, _ = spread(values)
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
    low = alt.X("low:Q", title=None, scale=scale)
    return alt.layer(
        centres.mark_rule(strokeWidth=2).encode(low, x2="high:Q"),
        chart_of(runs).mark_circle(size=40, opacity=0.6).encode(x, y, colour, tooltip=tooltip),
        centres.mark_circle(size=200, opacity=1),
        height=(36 + LINE * lines) * len(means),
        autosize=alt.AutoSizeParams(type="fit-x", contains="padding"),
    )
