"""Scores as hospitals join and come back."""

from collections.abc import Mapping, Sequence
from math import ceil, floor

import altair as alt

from dashboard.blocks import Drawing, Score
from dashboard.charts.common import (
    GREY,
    INK,
    LETTER,
    NARROWEST,
    Row,
    breadth,
    chart_of,
    folded,
    name_axis,
    panels,
)
from dashboard.reading import Moment, hospitals, marks, on_calendar, score, time_title, timeline
from dashboard.wording import BASELINE, EVERYONE, TITLES, labelled, listed, spoken
from fedsim.tasks import METRICS
from server.reporting.reports import Report, first_turn

_DASH = "M-1.2,-0.25H1.2V0.25H-1.2Z"
_PLOT = NARROWEST - 70
_BEFORE, _AFTER = "datum.since <= 0", "datum.since >= 0"


def curves_together(
    report: Report, metric: str, names: Sequence[str], pooled: bool = True
) -> Drawing:
    """The named hospitals over the baseline: of all that have joined if `pooled`, or their own."""
    moments, axis = _turns(report)
    turns, ends = (
        [m.label for m in moments],
        {m.label: m.stages(report)[-1] for m in moments if m.numbers},
    )
    reference = [stage["pooled"] if pooled else stage["sites"][names[0]] for stage in ends.values()]
    rows, floors = _hospital_rows(report, metric, names), []
    for turn, scores in zip(ends, reference, strict=True):
        if pooled:
            rows += _point(turn, EVERYONE, score(scores, metric))
        floors += _point(turn, BASELINE, Score(scores.get(METRICS[metric].baseline)))

    known = marks(report)
    colours, shapes = {n: known[n].colour for n in names}, {n: known[n].shape for n in names}
    colours |= ({EVERYONE: INK} if pooled else {}) | ({BASELINE: GREY} if floors else {})
    room = 40 if new_diagnoses(report) else 12
    widest, *others = sorted((breadth([name]) + 20 for name in colours), reverse=True)
    columns = 1 + int(max(0, _PLOT - widest) // max(others, default=_PLOT))
    legend = alt.Legend(
        title=None, orient="top", offset=room, columns=columns, symbolOpacity=1, labelLimit=0
    )
    colour = alt.Color("hospital:N", legend=legend)
    colour = colour.scale(domain=list(colours), range=list(colours.values()))
    shape = alt.Shape("hospital:N", legend=legend).scale(
        domain=list(colours),
        range=[(shapes | {BASELINE: _DASH}).get(n, "circle") for n in colours],
    )
    x = alt.X("turn:O", title=_time(report), axis=axis)
    x = x.scale(type="band", domain=turns, paddingInner=0.7, paddingOuter=0.35)
    y = _y(metric, rows + floors).title(
        labelled(TITLES[metric], report if pooled else reference[0])
    )
    picked = alt.selection_point(name="picked", fields=["hospital"], bind="legend")

    def strength(opacity: float) -> Row:
        return alt.when(picked).then(alt.value(opacity)).otherwise(alt.value(0.08))

    # Side by side within a turn, or their intervals would hide each other.
    offset = alt.XOffset("hospital:N").scale(domain=[n for n in colours if n != BASELINE])
    curves = chart_of(rows).encode(x, y, colour, offset)
    tooltip = _tooltip(report, metric)
    baseline = chart_of(floors).encode(x, y, tooltip=tooltip)
    dots = curves.encode(shape, opacity=strength(1), tooltip=tooltip)
    floor_marks = [
        baseline.mark_line(color=GREY, strokeWidth=1.5, strokeDash=[1, 3]),
        baseline.mark_point(color=GREY, shape=_DASH, filled=True, size=150, opacity=1),
    ]
    layers = [
        *_new_diagnoses(report, x),
        *(floor_marks if floors else []),
        curves.mark_rule(strokeWidth=1.5).encode(y="low:Q", y2="high:Q", opacity=strength(0.4)),
        curves.transform_filter(_BEFORE)
        .mark_line(strokeDash=[5, 4], strokeWidth=1.5)
        .encode(opacity=strength(0.7)),
        curves.transform_filter(_AFTER).mark_line(strokeWidth=2.5).encode(opacity=strength(1)),
        dots.transform_filter("datum.since < 0").mark_point(size=40, strokeWidth=1.3, filled=False),
        dots.transform_filter(_AFTER).mark_point(size=80, filled=True).add_params(picked),
    ]
    if any(row["returned"] for row in rows):
        rings = curves.transform_filter("datum.returned").mark_point(size=260, strokeWidth=1.3)
        layers.append(rings.encode(opacity=strength(1), description=alt.value("It came back")))
    fit = alt.AutoSizeParams(type="fit-x", contains="padding")
    return alt.layer(*layers, height=340 if pooled else 240, autosize=fit)


def curve_panels(report: Report, metric: str, names: Sequence[str]) -> alt.FacetChart:
    rows = _hospital_rows(report, metric, names)
    x = alt.X("number:Q", title="Turn").scale(domain=[1, report["stages_planned"]], nice=False)
    x = x.axis(tickCount=4, tickMinStep=1)
    if on_calendar(report):
        periods = [moment.label for moment in timeline(report)]
        x = alt.X("turn:O", title=None).scale(domain=periods)
        x = x.axis(values=[periods[0], periods[-1]], labelAngle=0, labelFlush=True)
    base = alt.Chart().encode(x, color=alt.Color("colour:N", scale=None))
    curves = base.encode(_y(metric, rows).title(None), tooltip=_tooltip(report, metric))
    layers = (
        base.mark_area(opacity=0.2).encode(y="low:Q", y2="high:Q"),
        curves.transform_filter(_BEFORE).mark_line(strokeDash=[3, 3], strokeWidth=1.2),
        curves.transform_filter(_AFTER).mark_line(strokeWidth=2),
        curves.transform_filter("datum.since == 0").mark_point(filled=True, size=45, opacity=1),
        curves.transform_filter("datum.returned").mark_point(size=60, strokeWidth=1, opacity=1),
    )
    return panels(layers, rows)


def missed_curve(report: Report, name: str, title: str, points: Mapping[int, Row]) -> Drawing:
    """By place on the timeline: how many were `missed`, from `low` to `high`, and their `text`."""
    (moments, axis), (colour, shape) = _turns(report), marks(report)[name]
    joined = sum(moments[at].numbers[-1] < first_turn(report, name) for at in points)
    rows = [
        {**point, "turn": moments[at].label, "since": place - joined}
        for place, (at, point) in enumerate(points.items())
    ]
    x = alt.X("turn:O", title=_time(report), axis=axis).scale(domain=[m.label for m in moments])
    y = alt.Y("missed:Q", title=title).scale(domain=[0, ceil(max(row["high"] for row in rows))])
    base = chart_of(rows).encode(x, y.axis(tickMinStep=1, tickCount=4, format="d"))
    dots = base.encode(
        tooltip=[alt.Tooltip("turn:N", title=_time(report)), alt.Tooltip("text:N", title="Missed")]
    )
    style: Row = {"color": colour, "shape": shape, "opacity": 1}
    layers = (
        base.mark_rule(color=colour, strokeWidth=1.5, opacity=0.4).encode(y="low:Q", y2="high:Q"),
        base.transform_filter(_BEFORE).mark_line(color=colour, strokeDash=[5, 4], strokeWidth=1.5),
        base.transform_filter(_AFTER).mark_line(color=colour, strokeWidth=2.5),
        dots.transform_filter("datum.since < 0").mark_point(size=50, filled=False, **style),
        dots.transform_filter(_AFTER).mark_point(size=90, filled=True, **style),
    )
    fit = alt.AutoSizeParams(type="fit-x", contains="padding")
    return alt.layer(*layers, height=200, autosize=fit)


def _turns(report: Report) -> tuple[list[Moment], alt.Axis]:
    """The timeline with its labels as they are drawn, and its axis."""
    moments = timeline(report)
    labels = [moment.label for moment in moments]
    if on_calendar(report):
        step = ceil((breadth(labels) + 12) * len(labels) / _PLOT)
        return moments, alt.Axis(values=labels[::-step][::-1], labelAngle=0, labelFlush=False)
    letters = int(_PLOT / len(labels) / LETTER)
    if letters < 10 < breadth(labels) / LETTER or letters < 8:
        return moments, name_axis(labels, slant=True)
    folds = [moment._replace(label=folded(moment.label, letters)) for moment in moments]
    return folds, name_axis(labels, slant=False)


def _hospital_rows(report: Report, metric: str, names: Sequence[str]) -> list[Row]:
    """`since` counts the points from the first that has a hospital's own teaching."""
    moments, known, rows = [m for m in _turns(report)[0] if m.numbers], hospitals(report), []
    for name in names:
        joined = sum(moment.numbers[-1] < first_turn(report, name) for moment in moments)
        own = {"place": report["order"].index(name), "colour": known[name].colour}
        for place, moment in enumerate(moments):
            stages = moment.stages(report)
            returned = any(stage["returning"] and stage["site"] == name for stage in stages)
            when = {"since": place - joined, "number": moment.numbers[-1], "returned": returned}
            found = score(stages[-1]["sites"][name], metric)
            rows += [{**row, **own, **when} for row in _point(moment.label, name, found)]
    return list(rows)


def _point(turn: str, name: str, found: Score) -> list[Row]:
    if found.value is None or found.unsure:
        return []
    low, high = found.interval or (found.value, found.value)
    place = {"turn": turn, "hospital": name, "since": 1, "returned": False}
    return [place | {"score": found.value, "low": low, "high": high, "shown": spoken(found)}]


def _y(metric: str, rows: Sequence[Row]) -> alt.Y:
    lowest = min(0.5, floor(10 * min((row["low"] for row in rows), default=0)) / 10)
    y = alt.Y("score:Q", title=TITLES[metric]).scale(domain=[lowest, 1], nice=False)
    return y.axis(format=".0%" if METRICS[metric].is_share else ".1f", tickCount=5)


def _time(report: Report) -> str:
    return time_title(report, calendar=on_calendar(report))


def _tooltip(report: Report, metric: str) -> list[alt.Tooltip]:
    titles = {"hospital": "Tested at", "turn": _time(report), "shown": TITLES[metric]}
    return [alt.Tooltip(f"{field}:N", title=title) for field, title in titles.items()]


def new_diagnoses(report: Report) -> dict[int, list[str]]:
    """By place on the timeline. All are new at the first, so it has no mark."""
    each = ([c for s in m.stages(report) for c in s["new_classes"]] for m in timeline(report))
    return {place: names for place, names in enumerate(each) if place and names}


def _new_diagnoses(report: Report, x: alt.X) -> list[alt.Chart]:
    turns, _ = _turns(report)
    new = new_diagnoses(report)
    rows = [{"turn": turns[at].label, "text": f"New: {listed(new[at], most=3)}"} for at in new]
    if not rows:
        return []
    tooltip = alt.Tooltip("text:N", title="Taught first here")
    signs = chart_of(rows).encode(x, y=alt.value(-12), tooltip=tooltip)
    room = max(50, _PLOT // len(turns)) if len(rows) > 1 else 260
    return [
        signs.mark_point(shape="triangle-down", color=INK, filled=True, size=50, opacity=0.7),
        signs.mark_text(dy=-13, fontSize=12, color=INK, limit=room).encode(text="text:N"),
    ]
