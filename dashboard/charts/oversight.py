"""Drift from period to period, and three models at each hospital."""

from collections.abc import Mapping, Sequence

import altair as alt

from dashboard.blocks import Drawing, Score
from dashboard.charts.common import (
    GREY,
    INK,
    LINE,
    NARROWEST,
    breadth,
    chart_of,
    folded,
    name_axis,
    side_axis,
)
from dashboard.wording import spoken

_ALARM = "#cc3311"
_FIT = alt.AutoSizeParams(type="fit-x", contains="padding")


def against_a_line(
    periods: Sequence[str], found: Sequence[tuple[str, Score, float, bool]], title: str, form: str
) -> Drawing:
    """Each of `found` is a period, its figure, the line's height, and if it raised an alarm."""
    rows = [
        {"period": period, "value": score.value, "line": line, "alarm": "yes" if alarm else "no"}
        | dict(zip(("low", "high"), score.interval or (), strict=True))
        for period, score, line, alarm in found
    ]
    slant = (breadth(periods) + 8) * len(periods) > NARROWEST - 70
    x = alt.X("period:O", title=None, axis=name_axis(periods, slant)).scale(domain=list(periods))
    y = alt.Y("value:Q", title=title).axis(format=form, tickCount=5)
    kinds = ["no", "yes"]
    colour = alt.Color("alarm:N", title="Alarm", legend=None)
    base = chart_of(rows).encode(x)
    marks = base.encode(colour.scale(domain=kinds, range=[INK, _ALARM]))
    shape = alt.Shape("alarm:N", title="Alarm", legend=None)
    tooltip = [
        alt.Tooltip("period:N", title="Period"),
        alt.Tooltip("value:Q", title=title, format=form),
    ]
    return alt.layer(
        marks.mark_point(filled=True, size=90, opacity=1).encode(
            y, shape.scale(domain=kinds, range=["circle", "triangle-up"]), tooltip=tooltip
        ),
        marks.mark_rule(strokeWidth=1.5).encode(y="low:Q", y2="high:Q"),
        base.mark_tick(color=GREY, thickness=2.5).encode(y="line:Q"),
        height=200,
        autosize=_FIT,
    )


def side_by_side(scores: Mapping[str, Mapping[str, Score]], title: str) -> Drawing:
    """By hospital and then by model. Only those with an interval are drawn."""
    rows = [
        {"hospital": folded(name, 30), "model": model, "score": found.value}
        | {"low": found.interval[0], "high": found.interval[1], "shown": spoken(found)}
        for name, own in scores.items()
        for model, found in own.items()
        if found.interval
    ]
    names = list(dict.fromkeys(str(row["hospital"]) for row in rows))
    models = list(next(iter(scores.values())))
    legend = alt.Legend(title=None, orient="top", labelLimit=0)
    base = chart_of(rows).encode(
        alt.Y("hospital:N", title=None, axis=side_axis()).scale(domain=names, paddingInner=0.35),
        alt.YOffset("model:N").scale(domain=models),
        alt.Color("model:N", legend=legend).scale(domain=models, range=["#009988", GREY, INK]),
    )
    tooltip = {"hospital": "Tested at", "model": "Model", "shown": title}
    dots = base.mark_point(filled=True, size=80, opacity=1).encode(
        alt.X("score:Q", title=title).scale(domain=[0, 1]).axis(format=".0%", tickCount=5),
        alt.Shape("model:N", legend=legend).scale(domain=models),
        tooltip=[alt.Tooltip(f"{field}:N", title=name) for field, name in tooltip.items()],
    )
    lines = max(name.count("\n") for name in names)
    spans = base.mark_rule(strokeWidth=1.5).encode(x="low:Q", x2="high:Q")
    return alt.layer(dots, spans, height=max(56, LINE * (lines + 2)) * len(names), autosize=_FIT)
