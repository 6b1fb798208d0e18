"""Repeated runs, with their mean and spread."""

from collections.abc import Sequence
from typing import NamedTuple

import altair as alt

from dashboard.charts.common import chart_of
from dashboard.colours import GREY, INK


class Repeats(NamedTuple):
    title: str
    values: Sequence[float]
    mean: float | None
    deviation: float | None


def spread_chart(groups: Sequence[Repeats], title: str, own: str | None) -> alt.LayerChart:
    """The best comes first. The group called `own` stands out."""
    means = [
        {
            "group": f"{name} (this run)" if name == own else name,
            "score": mean,
            "low": mean - (sd or 0),
            "high": mean + (sd or 0),
        }
        | {"colour": INK if name == own else GREY, "values": list(values)}
        for name, values, mean, sd in sorted(groups, key=lambda group: -(group.mean or 0))
        if mean is not None
    ]
    runs = [row | {"score": value} for row in means for value in row.pop("values")]
    # At least six points wide, or a trifle would fill the chart.
    ends = [row[key] for row in (*means, *runs) for key in ("score", "low", "high")]
    domain = [max(0, min(ends, default=0) - 0.03), min(1, max(ends, default=1) + 0.03)]
    x = alt.X("score:Q", title=None).scale(domain=domain).axis(format="%", grid=True, tickCount=6)
    y = alt.Y("group:N", title=None).scale(domain=[row["group"] for row in means])
    y = y.axis(labelLimit=420, labelOverlap=False)
    colour = alt.Color("colour:N", scale=None)
    tooltip = [
        alt.Tooltip("group:N", title="Method"),
        alt.Tooltip("score:Q", title=title, format=".1%"),
    ]
    mean = chart_of(means).encode(x, y, colour, tooltip=tooltip)
    return alt.layer(
        mean.mark_rule(strokeWidth=2).encode(x="low:Q", x2="high:Q"),
        chart_of(runs)
        .mark_circle(size=40, opacity=0.6, yOffset=9)
        .encode(x, y, colour, tooltip=tooltip),
        mean.mark_circle(size=170, opacity=1),
        height=50 + 36 * len(means),
    )
