"""A comparison's figures, drawn without a browser or a network."""

from typing import Any

import altair as alt
import vl_convert

from fedsim.tasks import TASKS
from server.compare.results.costs import explained
from server.compare.results.tables import in_words, label_of, scale_of, title
from server.reporting.reports import Report

# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MOST_BANDS, _PANELS_ACROSS = 4, 5


def figures(comparison: Report) -> dict[str, bytes]:
    """By file name."""
    rows = [row | {"label": label_of(row, comparison)} for row in comparison["rows"]]
    comparison = comparison | {"rows": rows}
    charts = {"scores": _scores(comparison)}
    if any(row["curve"][1:] for row in comparison["rows"]):
        charts["stages"] = _stages(comparison)
    if len({(row["series"], row["privacy"]["epsilon"]) for row in rows}) > len(
        {row["series"] for row in rows}
    ):
        charts["privacy"] = _privacy(comparison)
    files: dict[str, bytes] = {}
    for name, chart in charts.items():
        if marks := explained(rows):
            below = alt.Title(marks, orient="bottom", anchor="start", fontSize=10, fontWeight=400)
            chart = alt.vconcat(chart).properties(title=below)
        styled = chart.configure_view(stroke=None).configure_axis(labelFontSize=11, labelLimit=0)
        svg = vl_convert.vegalite_to_svg(styled.to_dict(), allowed_base_urls=[])
        files |= {f"{name}.svg": svg.encode(), f"{name}.pdf": vl_convert.svg_to_pdf(svg)}
    return files


def _scores(comparison: Report) -> Any:
    name, rows = comparison["score"], comparison["rows"]
    scale = scale_of(name)
    runs = [
        {"row": row["label"], "value": scale * value}
        for row in rows
        for value in row["scores"][name]["values"]
        if value is not None
    ]
    means = [{"row": row["label"], **_band(row["scores"][name], scale)} for row in rows]
    y = alt.Y("row:N", sort=[row["label"] for row in rows], title=None)
    subtitle = "Each run, and mean ± standard deviation"
    if "by_seed" in rows[0]["scores"][name]:
        subtitle = "Each fold, and all folds' cases together"
    axis = _axis_title(in_words(name), scale)
    x = alt.X("value:Q", scale=alt.Scale(zero=False, padding=15), title=axis)
    summed = alt.Chart({"values": means}).encode(y=y)
    return alt.layer(
        summed.mark_rule(color=_COLOURS[0], size=2).encode(
            x=alt.X("low:Q", title=axis), x2="high:Q"
        ),
        summed.mark_tick(color=_COLOURS[0], thickness=3, size=16, opacity=1).encode(x=x),
        alt.Chart({"values": runs}).mark_point(color="#444", size=25).encode(x=x, y=y),
    ).properties(
        title=alt.Title(title(comparison), subtitle=subtitle),
        width=360,
        height=alt.Step(26 if len(rows) <= len(_COLOURS) else 19),
    )


def _stages(comparison: Report) -> Any:
    """A method that trains all sites at once has one score, which is drawn as a level line."""
    rows = [row for row in comparison["rows"] if row["curve"]]
    last, labels = max(len(row["curve"]) for row in rows), [row["label"] for row in rows]
    points = [
        {"row": row["label"], "sites": stage, **_band(score, 100)}
        for row in rows
        for stage, score in enumerate(row["curve"] * (last // len(row["curve"])), start=1)
        if score["mean"] is not None
    ]
    few = len(rows) <= _MOST_BANDS
    subtitle = ["Mean ± standard deviation" if few else "Mean over the runs"]
    if any(len(row["curve"]) < last for row in rows):
        subtitle.append("Methods that train all sites at once are level, at their final score")
    if any(score["mean"] is None for row in rows for score in row["curve"]):
        subtitle.append("Only the stages with a dot have a score")
    axis = _axis_title(f"{in_words(TASKS[comparison['task']].main)} at those sites", 100)
    x = alt.X(
        "sites:O",
        title="Sites that have joined",
        scale=alt.Scale(domain=[*range(1, last + 1)]),
        axis=alt.Axis(labelAngle=0, labelOverlap=True),
    )
    y = alt.Y("value:Q", scale=alt.Scale(zero=False), title=axis)
    if len(rows) > len(_COLOURS):
        heading = alt.Title(title(comparison), subtitle=[axis, *subtitle, f"Grey: {labels[0]}"])
        return _panels(points, labels, x.title("Sites so far"), y.title(None)).properties(
            title=heading
        )
    colours = alt.Scale(domain=labels, range=_COLOURS[: len(labels)])
    legend = alt.Legend(title=None, labelLimit=0)
    base = alt.Chart({"values": points}).encode(x=x)
    lines = base.mark_line(point=True).encode(
        y=y, color=alt.Color("row:N", scale=colours, legend=legend)
    )
    bands = base.mark_area(opacity=0.1).encode(
        y=alt.Y("low:Q", title=axis),
        y2="high:Q",
        fill=alt.Fill("row:N", scale=colours, legend=None),
    )
    return (
        alt.layer(*([bands] if few else []), lines)
        .resolve_legend(color="independent", fill="independent")
        .properties(title=alt.Title(title(comparison), subtitle=subtitle), width=360, height=260)
    )


def _panels(points: list[Report], labels: list[str], x: Any, y: Any) -> Any:
    """One for each row, beside the first: no reader could tell so many lines apart."""
    first = {point["sites"]: point["value"] for point in points if point["row"] == labels[0]}
    values = [point | {"first": first.get(point["sites"])} for point in points]
    base, header = alt.Chart().encode(x=x), alt.Header(labelFontSize=11, labelPadding=2)
    layers = alt.layer(
        base.mark_line(color="#bbb").encode(y=alt.Y("first:Q", title=None)),
        base.mark_line(color=_COLOURS[0], point={"color": _COLOURS[0]}).encode(y=y),
        data={"values": values},
    ).properties(width=max(100, 6 * max(map(len, labels))), height=70)
    panel = alt.Facet("row:N", sort=labels, title=None, header=header)
    return layers.facet(panel, columns=_PANELS_ACROSS, spacing=10)


def _privacy(comparison: Report) -> Any:
    """The score against epsilon. A row without noise is a level line."""
    name, rows = comparison["score"], comparison["rows"]
    scale, series = scale_of(name), list(dict.fromkeys(row["series"] for row in rows))
    means = [
        {"series": row["series"], "epsilon": row["privacy"]["epsilon"], **band}
        for row in rows
        if (band := _band(row["scores"][name], scale))
    ]
    epsilons = sorted({row["privacy"]["epsilon"] for row in rows} - {None})
    axis = _axis_title(in_words(name), scale)
    x = alt.X(
        "epsilon:Q",
        title="Epsilon (lower is more private)",
        scale=alt.Scale(type="log", domain=[epsilons[0] / 1.2, epsilons[-1] * 1.2], nice=False),
        axis=alt.Axis(values=epsilons, format="~g"),
    )
    y = alt.Y("value:Q", scale=alt.Scale(zero=False, padding=15), title=axis)
    colours = [_COLOURS[place % len(_COLOURS)] for place in range(len(series))]
    legend = alt.Legend(title=None, labelLimit=0)
    colour = alt.Color("series:N", scale=alt.Scale(domain=series, range=colours), legend=legend)
    noisy = alt.Chart({"values": [m for m in means if m["epsilon"]]}).encode(x=x, color=colour)
    plain = alt.Chart({"values": [m for m in means if not m["epsilon"]]}).encode(color=colour)
    subtitle = ["Mean ± standard deviation"]
    if any(not mean["epsilon"] for mean in means):
        subtitle.append("Dashed: without noise, and so without a privacy guarantee")
    return alt.layer(
        noisy.mark_line(point=True).encode(y=y),
        noisy.mark_rule().encode(y=alt.Y("low:Q", title=axis), y2="high:Q"),
        plain.mark_rule(strokeDash=[6, 3], size=2).encode(y=y),
    ).properties(title=alt.Title(title(comparison), subtitle=subtitle), width=360, height=260)


def _band(score: Report, scale: int) -> dict[str, float]:
    if score["mean"] is None:
        return {}
    mean, deviation = scale * score["mean"], scale * (score["deviation"] or 0)
    return {"value": mean, "low": mean - deviation, "high": mean + deviation}


def _axis_title(words: str, scale: int) -> str:
    return words[0].upper() + words[1:] + (" (%)" if scale == 100 else "")
