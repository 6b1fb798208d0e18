"""How well the model works, and how that changed as hospitals joined."""

from dataclasses import replace

from dashboard.blocks import Blocks, Cell, Chart, Heading, Note, Notice, Score, Sentences, Table
from dashboard.charts.curves import curve_panels, curves_together, new_diagnoses
from dashboard.reading import (
    cases_tested,
    has_returns,
    hospitals,
    is_alone,
    is_joint,
    is_retested,
    joined,
    on_calendar,
    own_turn,
    score,
    shown,
    swinging,
    task_of,
    timeline,
    unplottable,
)
from dashboard.views import findings
from dashboard.views.diagnoses import screening_errors
from dashboard.wording import (
    BASELINE,
    EVERYONE,
    MEANINGS,
    MIDDLE_YEAR,
    RARE,
    TITLES,
    diseases,
    left_out,
    listed,
    not_plotted,
    when,
)
from fedsim.methods.registry import POOLING
from fedsim.tasks import METRICS
from server.reporting.reports import Report
from server.reporting.wording import counted_title, is_estimated, is_guarded


def summary(report: Report) -> Blocks:
    yield Sentences(
        [
            *findings.how_well(report, report["stages"][-1]["pooled"]),
            *findings.misses(report, report["details"]["pooled"]),
            *findings.where_worst(report),
            *findings.blind_spots(report),
            *findings.who_got_worse(report),
            *findings.below_best(report),
        ]
    )
    if (pooled := report["stages"][-1]["pooled"])["estimated"] and not pooled["n"]:
        yield Notice("info", "There are too few test patients for an estimate.")
    elif not pooled["n"]:
        yield Notice("info", "The latest model has not been tested at every hospital.")
    turns = "As each hospital trained alone" if is_alone(report) else "As hospitals joined"
    turns += " and came back" * has_returns(report)
    turns = "Along the calendar" if on_calendar(report) else turns
    yield Heading("After training together" if is_joint(report) else turns)


def curves(report: Report, metric: str) -> Blocks:
    stages = [moment.stages(report)[-1] for moment in timeline(report) if moment.numbers]
    unsure = unplottable(report, metric)
    names = [name for name in report["order"] if name not in unsure]
    over = "along the calendar" if on_calendar(report) else "after each hospital's turn"
    title = f"{TITLES[metric]} {over}"
    colours = {each.colour for name, each in hospitals(report).items() if name in names}
    together = len(colours) == len(names) or is_joint(report)
    parts = (part for s in stages for part in (s["pooled"], *(s["sites"][n] for n in names)))
    if not any(score(part, metric).interval for part in parts):
        reason = stages[0]["pooled"]["undefined"].get(metric, "The test sets are too small.")
        yield Notice("info", f"Nothing can be plotted. {reason}")
        return
    if together:
        yield Chart(title, curves_together(report, metric, names))
    else:
        yield Chart(title, curves_together(report, metric, []))
        yield Chart(f"{title}, a panel for each hospital", curve_panels(report, metric, names))
    spans = "Vertical lines" if together else "Vertical lines and shading"
    thing = task_of(report).words.thing
    new = f" A triangle above the chart marks where a new {thing} came in."
    new = new if new_diagnoses(report) else ""
    dashes = f" A line is dashed until its hospital's {own_turn(report)}." * (not is_joint(report))
    dashes += on_returns(report)
    yield Note(
        f"{_procedure(report)} Test cases are kept out of training.{dashes} {spans} are 95% "
        f"confidence intervals.{new} {MEANINGS[metric]}"
    )
    if unsure:
        yield Notice("info", not_plotted(unsure))


def on_returns(report: Report) -> str:
    """Sentences for under a curve, each with a space before it."""
    came, sentences = any(stage["returning"] for stage in report["stages"]), []
    if came and not is_joint(report):
        sentences.append("A ring marks where a hospital came back with new or corrected cases.")
    if on_calendar(report):
        sentences.append("Each point is its period's latest model, taught with no later image.")
    if not is_retested(report):
        sentences.append("A test with noise is never repeated, so each is on the cases of its day.")
    elif came or on_calendar(report):
        sentences.append("All points are on today's test cases, whatever their dates.")
    return "".join(f" {sentence}" for sentence in sentences)


def by_hospital(report: Report) -> Blocks:
    last, metrics = report["stages"][-1], shown(report)
    baseline = [BASELINE] if task_of(report).baselines else []
    screened = ["Missed", "False alarms"] if baseline and report["settings"]["positive"] else []

    def cells(scores: Report) -> list[Cell]:
        first, *others = (score(scores, metric) for metric in metrics)
        if first.value is not None and (few := scores.get("too_few")):
            first = replace(first, note=f"without {listed(few)}")
        return [
            cases_tested(scores) if scores["n"] else None,
            first,
            *([Score(scores[METRICS[metrics[0]].baseline])] if baseline else []),
            *others,
            *(screening_errors(scores["screening"]).get(title) for title in screened),
        ]

    def date(name: str) -> str:
        return (when(report["sites"][name]["joined"]) or "yes") if name in taught else "not yet"

    taught = joined(report)
    yield Heading(
        "Each hospital alone" if is_alone(report) else "The latest model at each hospital"
    )
    titles = [TITLES[metrics[0]], *baseline, *(TITLES[m] for m in metrics[1:]), *screened]
    rows = [[h, date(name), *cells(last["sites"][name])] for name, h in hospitals(report).items()]
    rows.append([EVERYONE, None, *cells(last["pooled"])])
    size = f"Test {counted_title(report).lower()}"
    yield Table("hospitals", ["Hospital", "Joined", size, *titles], rows)
    meanings = " ".join(MEANINGS[metric] for metric in metrics)
    yield Note(f"In brackets: 95% confidence intervals. {meanings}")
    if screened:
        yield Note(f"Missed and false alarms are those of screening for {diseases(report)}.")
    if any(scores.get("too_few") for scores in last["sites"].values()):
        yield Note(left_out(is_estimated(report)))
    if is_guarded(report) and any(site["joined"] for site in report["sites"].values()):
        yield Note(MIDDLE_YEAR)
    if few := [name for name in report["order"] if swinging(report, name)]:
        yield Note(f"{RARE} That is so at {listed(few)}.")


def _procedure(report: Report) -> str:
    if is_alone(report):
        return (
            "Each hospital trains a model of its own. Until it has one it is scored with the mean "
            "answer of the earlier hospitals' models."
        )
    if report["method"] in POOLING:
        return "One model learnt from all hospitals' images in one place, and was tested at each."
    if is_joint(report):
        return "All hospitals taught one model together, which was then tested at each."
    turns = "a turn" if all(stage["pooled"]["n"] for stage in report["stages"]) else "some turns"
    where = "those that answer" if report["gaps"] else "all of them"
    return f"The hospitals teach one model in turn. After {turns} it is tested at {where}."
