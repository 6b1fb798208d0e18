"""How well the model works, and how that changed as hospitals joined."""

from dashboard.blocks import Blocks, Cell, Chart, Heading, Note, Notice, Score, Sentences, Table
from dashboard.charts.curves import curve_panels, curves_together
from dashboard.colours import PALETTE, hospitals
from dashboard.reading import is_joint, joined, rare, score
from dashboard.views import findings
from dashboard.wording import (
    BASELINE,
    EVERYONE,
    MEANINGS,
    METRICS,
    RARE,
    TITLES,
    listed,
    not_plotted,
    when,
)
from server.reports import Report


def summary(report: Report) -> Blocks:
    yield Sentences(
        [
            *findings.how_well(report["stages"][-1]["pooled"], report["task"]),
            *findings.misses(report, report["details"]["pooled"]),
            *findings.where_worst(report),
            *findings.who_got_worse(report),
        ]
    )
    if not report["stages"][-1]["pooled"]["n"]:
        yield Notice("info", "The latest model has not been tested at every hospital.")
    yield Heading("After training together" if is_joint(report) else "As hospitals joined")


def curves(report: Report, metric: str) -> Blocks:
    stages = report["stages"]
    sites = stages[-1]["sites"]
    unsure = [name for name in report["order"] if score(sites[name], metric).unsure]
    names = [name for name in report["order"] if name not in unsure]
    title = f"{TITLES[metric]} after each hospital's turn"
    together = len(names) <= len(PALETTE) or is_joint(report)
    parts = (part for s in stages for part in (s["pooled"], *(s["sites"][n] for n in names)))
    if not any(score(part, metric).interval for part in parts):
        reason = stages[-1]["pooled"]["undefined"].get(metric, "There are too few test cases.")
        yield Notice("info", f"Nothing can be plotted. {reason}")
        return
    if together:
        yield Chart(title, curves_together(report, metric, names))
    else:
        yield Chart(title, curves_together(report, metric, []))
        yield Chart(f"{title}, a panel for each hospital", curve_panels(report, metric, names))
    turns = "a turn" if all(stage["pooled"]["n"] for stage in stages) else "some turns"
    reading = (
        "All hospitals taught one model together, which was then tested at each"
        if is_joint(report)
        else f"The hospitals teach one model in turn. After {turns} it is tested at all of them"
    )
    spans = "Vertical lines" if together else "Vertical lines and shading"
    thing = "structure" if report["task"] == "segmentation" else "diagnosis"
    marked = any(stage["new_classes"] for stage in stages[1:])
    new = (
        f" A triangle above the chart marks a hospital that brought a new {thing}."
        if marked
        else ""
    )
    dashes = "" if is_joint(report) else " A line is dashed until its hospital joins."
    yield Note(
        f"{reading}, on cases that it never learnt from.{dashes} {spans} are 95% "
        f"confidence intervals.{new} {MEANINGS[metric]}"
    )
    if unsure:
        yield Notice("info", not_plotted(unsure, metric))


def by_hospital(report: Report) -> Blocks:
    last, metrics = report["stages"][-1], METRICS[report["task"]]
    baseline = [BASELINE] if "accuracy" in metrics else []

    def cells(scores: Report) -> list[Cell]:
        floor = [Score(scores["majority_accuracy"])] if baseline else []
        return [scores["n"] or None, *(score(scores, metric) for metric in metrics), *floor]

    def date(name: str) -> str:
        return (when(report["sites"][name]["joined"]) or "yes") if name in taught else "not yet"

    taught = joined(report)
    yield Heading("The latest model at each hospital")
    yield Table(
        "hospitals",
        ["Hospital", "Joined", "Test cases", *(TITLES[metric] for metric in metrics), *baseline],
        [
            *([h, date(h.name), *cells(last["sites"][h.name])] for h in hospitals(report).values()),
            [EVERYONE, None, *cells(last["pooled"])],
        ],
    )
    yield Note(
        " ".join(["In brackets: 95% confidence intervals.", *map(MEANINGS.__getitem__, metrics)])
    )
    if few := [name for name in report["order"] if rare(report["details"]["sites"][name])]:
        yield Note(f"{RARE} That is so at {listed(few)}.")
