"""Altair charts of a report."""

from typing import Any

import altair as alt

from server.reports import Report

# Colours that stay distinct under colour blindness. With the shapes they tell 40 sites apart.
_COLOURS = ["#4477AA", "#EE6677", "#228833", "#CCBB44", "#66CCEE", "#AA3377", "#EE7733", "#888888"]
_SHAPES = ["circle", "square", "triangle-up", "diamond", "cross"]


def curve_rows(report: Report, metric: str) -> list[dict[str, Any]]:
    """One row for each site and stage that has a score."""
    labels = _stage_labels(report)
    return [
        {
            "stage": labels[index],
            "hospital": name,
            "score": stage["sites"][name][metric],
            "cases": stage["sites"][name]["n"],
            "since": index - position if stage["site"] else 0,
        }
        for position, name in enumerate(report["order"])
        for index, stage in enumerate(report["stages"])
        if stage["sites"][name][metric] is not None
    ]


def accuracy_curves(report: Report, metric: str, title: str) -> alt.LayerChart:
    """Each site's score over the stages, dashed until it joins, above the pooled baseline."""
    order, stages = report["order"], _stage_labels(report)
    x = alt.X("stage:O", title="Hospital that has just taught the model")
    x = x.scale(domain=stages).axis(labelAngle=-30)
    y = alt.Y("score:Q", title=title).scale(domain=[0, 1]).axis(format="%")
    colour = alt.Color("hospital:N", title="Tested at", legend=alt.Legend(symbolOpacity=1)).scale(
        domain=order, range=[_COLOURS[index % len(_COLOURS)] for index in range(len(order))]
    )
    shape = alt.Shape("hospital:N", title="Tested at").scale(
        domain=order, range=[_SHAPES[index % len(_SHAPES)] for index in range(len(order))]
    )
    curves = alt.Chart({"values": curve_rows(report, metric)}).encode(x, y, colour)
    tooltip = [
        alt.Tooltip("hospital:N", title="Tested at"),
        alt.Tooltip("stage:O", title="After"),
        alt.Tooltip("score:Q", title=title, format=".1%"),
        alt.Tooltip("cases:Q", title="Test cases"),
    ]
    baseline = [
        {"stage": label, "score": stage["pooled"].get(f"majority_{metric}")}
        for label, stage in zip(stages, report["stages"], strict=False)
    ]
    floor = alt.Chart({"values": baseline}).encode(x, y)
    layers = alt.layer(
        floor.mark_area(color="grey", opacity=0.15),
        curves.transform_filter("datum.since <= 0").mark_line(strokeDash=[4, 4], opacity=0.6),
        curves.transform_filter("datum.since >= 0").mark_line(strokeWidth=2.5),
        curves.mark_point(filled=True, size=70).encode(
            shape,
            opacity=alt.when("datum.since >= 0").then(alt.value(1)).otherwise(alt.value(0.4)),
            tooltip=tooltip,
        ),
    )
    return alt.LayerChart(layer=layers.layer, height=460)


def _stage_labels(report: Report) -> list[str]:
    if report["settings"]["schedule"] == "joint":
        return ["All together"]
    return [f"{number}. {site}" for number, site in enumerate(report["order"], start=1)]
