"""One hospital's results, or those of all together."""

import re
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
    Sentences,
    Table,
)
from dashboard.charts.curves import curves_together
from dashboard.reading import (
    after_each_turn,
    cases_tested,
    changes,
    count,
    counts_before_and_after,
    counts_what,
    is_alone,
    is_joint,
    joined,
    on_chance,
    own_turn,
    score,
    shown,
    swinging,
    task_of,
)
from dashboard.runs import Gain
from dashboard.views import answers, diagnoses, findings, overview
from dashboard.views.oversight import misses
from dashboard.views.several import gains
from dashboard.views.study import paper
from dashboard.wording import (
    CHANCE,
    MEANINGS,
    RARE,
    SCREENING,
    TITLES,
    counted,
    in_cases,
    in_units,
    labelled,
    left_out,
    listed,
)
from fedsim.tasks import Rows
from server.reporting.reports import Report
from server.reporting.wording import has_noise, headline_of, is_guarded, missing_from, remarks

TOGETHER = "All hospitals together"
_FEW_PATIENTS = 20


def results(report: Report, name: str | None, gain: Gain | None) -> Blocks:
    scores, details = (_of(part, name) for part in (report["stages"][-1], report["details"]))
    if name is not None and name not in joined(report):
        yield Notice(
            "info", f"{name} has not had its turn: the model scored here learnt nothing from it."
        )
    if not scores or not details or not scores["n"]:
        if scores and scores["estimated"]:
            yield Notice("info", "There are too few test patients here for an estimate.")
        else:
            yield Notice("info", "The latest model has not been tested here.")
        tested = name and any(stage["sites"][name]["n"] for stage in report["stages"])
        if name and tested and report["settings"]["positive"]:
            yield from misses.over_time(report, name)
        return
    gained = gains.sentence(report, name, gain) if gain else ()
    yield Sentences(
        [*findings.how_well(report, scores), *gained, *findings.misses(report, details)]
    )
    if scores["units"] < _FEW_PATIENTS:
        size = in_units(scores["units"], scores)
        yield Notice("warning", f"Tested on only {size}, so every figure here is rough.")
    if few := scores.get("too_few"):
        sizes = listed((f"{label} ({in_units(n, scores)})" for label, n in few.items()), most=30)
        rule = left_out(scores["estimated"])
        yield Notice("warning", f"There are too few test cases of {sizes} to judge. {rule}")
    elif name is not None and (few := swinging(report, name)):
        yield Notice("warning", f"There are too few test cases of {listed(few)} to judge. {RARE}")
    yield _figures(report, name, scores)
    if "structures" in scores:
        yield from _structures(scores)
    if "findings" in scores:
        yield from answers.each_finding(scores, _learnt(report, name), report["classes"])
    if "by_distance" in scores:  # Its remarks say the same.
        yield from answers.by_distance(scores)
    else:
        yield from map(Note, remarks(report, scores))
    for rows in task_of(report).further(scores):
        yield from _further(rows, scores)
    if "screening" in details:
        yield from diagnoses.screening(report, details["screening"])
    if "screening" in scores and name is not None:
        yield from misses.over_time(report, name)
    if "classes" in details:
        yield from diagnoses.each_diagnosis(details["classes"], scores, _learnt(report, name))
    if "confusion" in details:
        yield from diagnoses.confusion(details["confusion"], scores)
        yield from diagnoses.roc_and_calibration(details, scores)
    if name is not None:  # Those of all together are on the page for a paper.
        yield from paper.results(report, scores, details)
    yield from _subgroups(report, scores, details["subgroups"])
    if name is not None and not is_joint(report):
        yield from _joining(report, name)
    if gain and (found := _of(gain.changes, name)):
        joining = "Together" if is_alone(report) else "In this run"
        yield Heading("Against training together" if is_alone(report) else "Against training alone")
        yield Table("alone", ["Score", "Alone", joining, "Change"], _rows(report, found))
        fold = " It is that of this fold alone." * (gain.folds > 1)
        yield Note(f"{gains.source(gain)}{fold} {CHANCE}")


def _of(part: Report, name: str | None) -> Report | None:
    found: Report | None = part["pooled"] if name is None else part["sites"].get(name)
    return found


def _learnt(report: Report, name: str | None) -> list[str]:
    if is_alone(report) and name in joined(report):
        site = report["sites"][name]
        return [label for label in site["classes"] if label not in site["withheld"]]
    return list(report["classes"])


def _figures(report: Report, name: str | None, scores: Report) -> Figures:
    sites = [report["sites"][each] for each in (joined(report) if name is None else [name])]
    cases, patients, unnamed = (
        sum(site[key] for site in sites) for key in ("cases", "patients", "without_patient_id")
    )
    whose = f"from {counted(patients, 'patient')}"
    if unnamed:
        mixed = f"{cases - unnamed:,} {whose}, {unnamed:,} without an id"
        whose = mixed if unnamed < cases else "no patient ids"
    if is_guarded(report):
        whose = "many without a patient id" if unnamed else ""
    size = "Patients in all" if has_noise(report) else "Cases in all"
    return Figures(
        {size: Count(cases, whose, is_guarded(report))}
        | {f"Test {counts_what(scores)}": cases_tested(scores)}
        | {labelled(TITLES[m], scores): score(scores, m) for m in shown(report)}
    )


def _structures(scores: Report) -> Blocks:
    what = counts_what(scores).capitalize()
    yield Heading("Each structure")
    yield Table(
        "structures",
        ["Structure", f"{what} with it", "Dice", f"{what} without it", TITLES["false_alarm_rate"]],
        [
            [
                *(name, count(s["present"], scores), score(s, "dice")),
                *(count(s["absent"], scores), score(s, "false_alarm_rate")),
            ]
            for name, s in scores["structures"].items()
        ],
    )
    yield Note(f"{MEANINGS['dice']} {MEANINGS['false_alarm_rate']}")


def _further(rows: Rows, scores: Report) -> Blocks:
    def cell(row: Report, key: str, form: str) -> Cell:
        if form in ("score", "interval"):
            return score(row, key)
        return count(row[key], scores) if form == "count" else row[key]

    yield Heading(rows.heading)
    yield Table(
        re.split(r"\W", rows.heading.lower())[0],
        [rows.noun, *(column.title for column in rows.columns)],
        [
            [name, *(cell(row, key, form) for _, key, form in rows.columns)]
            for name, row in scores[rows.key].items()
        ],
    )
    yield Note(rows.note)


def _subgroups(report: Report, scores: Report, subgroups: Report) -> Blocks:
    if not subgroups:
        return
    metrics = task_of(report).pooled
    groups = [(c, v, g) for c, found in subgroups.items() for v, g in found["groups"].items()]
    screened = ["Sensitivity", "Specificity"] if any(g.get("screening") for *_, g in groups) else []

    def row(column: str, value: str, group: Report) -> list[Cell]:
        rates = diagnoses.screening_rates(group.get("screening"))
        cells = [*(score(group, metric) for metric in metrics), *map(rates.get, screened)]
        return [f"{column}: {value}", count(group["n"], scores), *cells]

    yield Heading("Subgroups")
    if groups:
        titles = [*(TITLES[metric] for metric in metrics), *(f"{t} in screening" for t in screened)]
        header = ["Group", f"Test {counts_what(scores)}", *titles]
        yield Table("subgroups", header, [row(*g) for g in groups])
    for column, found in subgroups.items():
        if found["withheld"]:
            cases = in_cases(found["withheld"], scores, "test case")
            yield Note(" ".join([f"In no row of '{column}': {cases}.", *missing_from(found)]))
        elif missing := missing_from(found):
            yield Note(" ".join([f"By '{column}':", *missing]))


def _joining(report: Report, name: str) -> Blocks:
    metric, turn = headline_of(report), own_turn(report)
    yield Heading(f"Before and after its {turn}")
    notes = ["It came first, so there was no model before it."] * (name == report["order"][0])
    if any(found.interval for found in after_each_turn(report, name, metric)):
        notes += [f"The line is dashed until its {turn}."] * (name != report["order"][0])
        notes += filter(None, [overview.on_returns(report).strip()])
        chart = curves_together(report, metric, [name], pooled=False)
        yield Chart(f"{TITLES[metric]} at this hospital after each turn", chart)
    periods = {"on_joining": f"over its own {turn}", "since_joining": f"from its {turn} to now"}
    rows = [
        [f"{title}, {words}", *cells]
        for period, words in periods.items()
        for title, *cells in _rows(report, changes(report, name, period))
    ]
    if rows:
        yield Table("joining", ["Score", "Before", "After", "Change"], rows)
        notes.append(on_chance(report))
    yield Note(" ".join(notes) or "There is nothing to compare yet.")


def _rows(report: Report, found: Report) -> list[Sequence[Cell]]:
    titles = {key: TITLES[key] for key in task_of(report).judged} | SCREENING
    return [
        [title, *counts_before_and_after(found[key])]
        for key, title in titles.items()
        if found.get(key) and found[key]["difference"] is not None
    ]
