"""One hospital's results, or those of all together."""

from collections.abc import Sequence

from dashboard.blocks import (
    Blocks,
    Cell,
    Chart,
    Count,
    Figures,
    Heading,
    Note,
    Notice,
    Score,
    Sentences,
    Table,
)
from dashboard.charts.curves import curves_together
from dashboard.reading import change, changes, is_joint, joined, main_metric, rare, score
from dashboard.views import diagnoses, findings
from dashboard.wording import MEANINGS, METRICS, RARE, TITLES, counted, listed
from server.reports import Report

TOGETHER = "All hospitals together"

_FEW_PATIENTS = 20
CHANCE = (
    "Both models were tested on the same patients. A change counts as better or worse only if its "
    "95% confidence interval leaves out zero."
)


def results(report: Report, name: str | None, alone: Report | None) -> Blocks:
    """`alone` compares the run with one in which each hospital trained alone."""
    scores, details = (_of(part, name) for part in (report["stages"][-1], report["details"]))
    if name is not None and name not in joined(report):
        yield Notice("info", f"{name} has not had its turn: the model has learnt nothing from it.")
    if not scores or not details or not scores["n"]:
        yield Notice("info", "The latest model has not been tested here.")
        return
    yield Sentences([*findings.how_well(scores, report["task"]), *findings.misses(report, details)])
    if scores["patients"] < _FEW_PATIENTS:
        patients = counted(scores["patients"], "patient")
        yield Notice("warning", f"Tested on only {patients}, so every figure here is rough.")
    elif few := rare(details):
        yield Notice("warning", f"There are too few test cases of {listed(few)} to judge. {RARE}")
    yield _figures(report, name, scores)
    if report["task"] == "segmentation":
        yield from _structures(scores["structures"])
    else:
        yield from diagnoses.screening(report, details["screening"])
        yield from diagnoses.each_diagnosis(details["classes"], report["classes"])
        yield from diagnoses.confusion(details["confusion"])
        yield from diagnoses.roc_and_calibration(details, scores)
    yield from _subgroups(report, details["subgroups"])
    if name is not None and not is_joint(report):
        yield from _joining(report, name)
    if alone and (found := _of(alone, name)):
        yield Heading("Against training alone")
        yield Table("alone", ["Score", "Alone", "In this run", "Change"], _rows(report, found))
        yield Note(
            f"Alone, each hospital has a model that learnt from its own cases only. {CHANCE}"
        )


def before_and_after(report: Report, found: Report) -> list[Cell]:
    """The main score at two times, and then the change in each judged score."""
    main = found[main_metric(report)]
    differences = (change(found.get(key)) for key in findings.JUDGED[report["task"]])
    return [Score(main["before"]), Score(main["after"]), *differences]


def _of(part: Report, name: str | None) -> Report | None:
    found: Report | None = part["pooled"] if name is None else part["sites"].get(name)
    return found


def _figures(report: Report, name: str | None, scores: Report) -> Figures:
    sites = [report["sites"][each] for each in (joined(report) if name is None else [name])]
    cases, patients = (sum(site[key] for site in sites) for key in ("cases", "patients"))
    return Figures(
        {
            "Cases in all": Count(cases, f"from {counted(patients, 'patient')}"),
            "Kept for testing": Count(
                scores["n"], f"from {counted(scores['patients'], 'patient')}"
            ),
        }
        | {TITLES[metric]: score(scores, metric) for metric in METRICS[report["task"]]}
    )


def _structures(structures: Report) -> Blocks:
    yield Heading("Each structure")
    yield Table(
        "structures",
        ["Structure", "Cases with it", "Dice", "Cases without it", TITLES["false_alarm_rate"]],
        [
            [name, s["present"], score(s, "dice"), s["absent"], score(s, "false_alarm_rate")]
            for name, s in structures.items()
        ],
    )
    yield Note(f"{MEANINGS['dice']} {MEANINGS['false_alarm_rate']}")


def _subgroups(report: Report, subgroups: Report) -> Blocks:
    if not subgroups:
        return
    metrics = findings.JUDGED[report["task"]]
    groups = [(c, v, g) for c, found in subgroups.items() for v, g in found["groups"].items()]
    screened = ["Sensitivity", "Specificity"] if any(g.get("screening") for *_, g in groups) else []

    def row(column: str, value: str, group: Report) -> list[Cell]:
        rates = diagnoses.screening_rates(group.get("screening"))
        cells = [*(score(group, metric) for metric in metrics), *map(rates.get, screened)]
        return [f"{column}: {value}", group["n"], *cells]

    yield Heading("Subgroups")
    if groups:
        titles = [*(TITLES[metric] for metric in metrics), *(f"{t} in screening" for t in screened)]
        yield Table("subgroups", ["Group", "Test cases", *titles], [row(*g) for g in groups])
    for column, found in subgroups.items():
        if found["withheld"]:
            cases = counted(found["withheld"], "test case")
            yield Note(f"Not shown: {cases} whose '{column}' is not recorded, or very rare.")


def _joining(report: Report, name: str) -> Blocks:
    metric = main_metric(report)
    yield Heading("Before and after joining")
    if not score(report["stages"][-1]["sites"][name], metric).unsure:
        chart = curves_together(report, metric, [name], pooled=False)
        yield Chart(f"{TITLES[metric]} at this hospital after each turn", chart)
    periods = {"on_joining": "over its own turn", "since_joining": "from its turn to now"}
    rows = [
        [f"{title}, {words}", *cells]
        for period, words in periods.items()
        for title, *cells in _rows(report, changes(report, name, period))
    ]
    if rows:
        yield Table("joining", ["Score", "Before", "After", "Change"], rows)
    first = " It came first, so there was no model before it." if name == report["order"][0] else ""
    yield Note(f"The line is dashed until this hospital joins.{first} {CHANCE if rows else ''}")


def _rows(report: Report, found: Report) -> list[Sequence[Cell]]:
    return [
        [TITLES[key], Score(found[key]["before"]), Score(found[key]["after"]), change(found[key])]
        for key in findings.JUDGED[report["task"]]
        if found.get(key)
    ]
