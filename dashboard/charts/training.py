"""What happened round by round."""

from collections.abc import Mapping, Sequence

import altair as alt

from dashboard.blocks import Drawing
from dashboard.charts.common import GREY, INK, chart_of, panels
from dashboard.reading import hospitals, turn_names
from server.reporting.reports import Report

_KINDS = ("Cases it learns from", "Cases held back")


def loss_panels(
    report: Report, rounds: Sequence[tuple[str, int, Mapping[str, float]]]
) -> alt.FacetChart:
    known, turns = hospitals(report), zip(turn_names(report), report["stages"], strict=False)
    colours = {name: known[stage["site"]].colour for name, stage in turns if stage["site"]}
    names = list(dict.fromkeys(name for name, *_ in rounds))
    rows = [
        {"hospital": name, "place": names.index(name), "colour": colours.get(name, GREY)}
        | {"round": number, "kind": kind, "loss": loss}
        for name, number, figures in rounds
        for kind, loss in zip(_KINDS, _losses(figures), strict=True)
        if loss is not None
    ]
    base = alt.Chart().encode(
        _round(max(number for _, number, _ in rounds)),
        alt.Y("loss:Q", title="Loss").axis(tickCount=3),
        alt.Color("colour:N", scale=None),
        tooltip=[
            alt.Tooltip("round:Q", title="Round"),
            alt.Tooltip("kind:N", title="On"),
            alt.Tooltip("loss:Q", title="Loss", format=".3f"),
        ],
    )
    dashes = alt.StrokeDash("kind:N", legend=None).scale(
        domain=list(_KINDS), range=[[1, 0], [4, 3]]
    )
    layers = (base.mark_line().encode(dashes), base.mark_circle(size=18, opacity=1))
    return panels(layers, rows)


def fusion_curve(shares: Sequence[float]) -> Drawing:
    rows = [{"round": number, "share": share} for number, share in enumerate(shares, start=1)]
    line = chart_of(rows).encode(
        _round(len(shares)),
        alt.Y("share:Q", title="Own share kept").scale(domain=[0, 1]).axis(format=".0%"),
        tooltip=alt.Tooltip("share:Q", title="Own share kept", format=".0%"),
    )
    return alt.layer(line.mark_line(color=INK), line.mark_circle(color=INK), height=220, width=480)


def _losses(figures: Mapping[str, float]) -> tuple[float, float | None]:
    """The whole loss has terms that are phased in, so it can rise while the errors fall."""
    term = "cross_entropy" if "negative_cross" in figures else "loss"
    return figures[term], figures.get("validation_loss")


def _round(last: int) -> alt.X:
    x = alt.X("round:Q", title="Round").scale(domain=[1, last], nice=False)
    return x.axis(tickMinStep=1, tickCount=min(5, max(1, last - 1)), format="d")
