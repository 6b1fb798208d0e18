"""Scores as hospitals join."""

from collections.abc import Sequence
from itertools import cycle
from math import floor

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
from dashboard.reading import hospitals, score, turn_labels
from dashboard.wording import BASELINE, EVERYONE, TITLES, labelled, listed, spoken
from fedsim.tasks import METRICS
from server.reporting.reports import Report, first_turn

_SHAPES = ["circle", "square", "triangle-up", "diamond", "cross", "triangle-down"]
_DASH = "M-1.2,-0.25H1.2V0.25H-1.2Z"
_PLOT = NARROWEST - 70
_BEFORE, _AFTER = "datum.since <= 0", "datum.since >= 0"


def curves_together(
    report: Report, metric: str, names: Sequence[str], pooled: bool = True
) -> Drawing:
    """The named hospitals over the baseline: of all that have joined if `pooled`, or their own."""
    (turns, slant), stages = _turns(report), report["stages"]
    reference = [stage["pooled"] if pooled else stage["sites"][names[0]] for stage in stages]
    rows, floors = _hospital_rows(report, metric, names), []
    for turn, scores in zip(turns, reference, strict=False):
        if pooled:
            rows += _point(turn, EVERYONE, score(scores, metric))
        floors += _point(turn, BASELINE, Score(scores.get(METRICS[metric].baseline)))

    colours = {name: hospitals(report)[name].colour for name in names}
    shapes = dict(zip(report["order"], cycle(_SHAPES), strict=False))
    colours |= ({EVERYONE: INK} if pooled else {}) | ({BASELINE: GREY} if floors else {})
    room = 40 if any(stage["new_classes"] for stage in stages[1:]) else 12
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
    x = alt.X("turn:O", title="After the turn of", axis=name_axis(turns, slant))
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
    baseline = chart_of(floors).encode(x, y, tooltip=_tooltip(metric))
    dots = curves.encode(shape, opacity=strength(1), tooltip=_tooltip(metric))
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
    fit = alt.AutoSizeParams(type="fit-x", contains="padding")
    return alt.layer(*layers, height=340 if pooled else 240, autosize=fit)


def curve_panels(report: Report, metric: str, names: Sequence[str]) -> alt.FacetChart:
    rows = _hospital_rows(report, metric, names)
    x = alt.X("number:Q", title="Turn").scale(domain=[1, report["stages_planned"]], nice=False)
    base = alt.Chart().encode(
        x.axis(tickCount=4, tickMinStep=1), color=alt.Color("colour:N", scale=None)
    )
    curves = base.encode(_y(metric, rows).title(None), tooltip=_tooltip(metric))
    layers = (
        base.mark_area(opacity=0.2).encode(y="low:Q", y2="high:Q"),
        curves.transform_filter(_BEFORE).mark_line(strokeDash=[3, 3], strokeWidth=1.2),
        curves.transform_filter(_AFTER).mark_line(strokeWidth=2),
        curves.transform_filter("datum.since == 0").mark_point(filled=True, size=45, opacity=1),
    )
    return panels(layers, rows)


def _turns(report: Report) -> tuple[list[str], bool]:
    """Their labels, and whether those must be slanted."""
    turns = turn_labels(report)
    letters = int(_PLOT / len(turns) / LETTER)
    if letters < 10 < breadth(turns) / LETTER or letters < 8:
        return turns, True
    return [folded(label, letters) for label in turns], False


def _hospital_rows(report: Report, metric: str, names: Sequence[str]) -> list[Row]:
    turns, known = _turns(report)[0], hospitals(report)
    return [
        {
            **row,
            "since": number - first_turn(report, name),
            "number": number,
            "place": report["order"].index(name),
            "colour": known[name].colour,
        }
        for name in names
        for number, stage in enumerate(report["stages"], start=1)
        for row in _point(turns[number - 1], name, score(stage["sites"][name], metric))
    ]


def _point(turn: str, name: str, found: Score) -> list[Row]:
    if found.value is None or found.unsure:
        return []
    low, high = found.interval or (found.value, found.value)
    place = {"turn": turn, "hospital": name, "since": 1}
    return [place | {"score": found.value, "low": low, "high": high, "shown": spoken(found)}]


def _y(metric: str, rows: Sequence[Row]) -> alt.Y:
    lowest = min(0.5, floor(10 * min((row["low"] for row in rows), default=0)) / 10)
    y = alt.Y("score:Q", title=TITLES[metric]).scale(domain=[lowest, 1], nice=False)
    return y.axis(format=".0%" if METRICS[metric].is_share else ".1f", tickCount=5)


def _tooltip(metric: str) -> list[alt.Tooltip]:
    titles = {"hospital": "Tested at", "turn": "After the turn of", "shown": TITLES[metric]}
    return [alt.Tooltip(f"{field}:N", title=title) for field, title in titles.items()]


def _new_diagnoses(report: Report, x: alt.X) -> list[alt.Chart]:
    """All are new at the first turn, so it has no mark."""
    turns, _ = _turns(report)
    rows = [
        {"turn": turn, "text": f"New: {listed(stage['new_classes'], most=3)}"}
        for turn, stage in zip(turns[1:], report["stages"][1:], strict=False)
        if stage["new_classes"]
    ]
    if not rows:
        return []
    tooltip = alt.Tooltip("text:N", title="Taught first here")
    marks = chart_of(rows).encode(x, y=alt.value(-12), tooltip=tooltip)
    room = max(50, _PLOT // len(turns)) if len(rows) > 1 else 260
    return [
        marks.mark_point(shape="triangle-down", color=INK, filled=True, size=50, opacity=0.7),
        marks.mark_text(dy=-13, fontSize=12, color=INK, limit=room).encode(text="text:N"),
    ]
