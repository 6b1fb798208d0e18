"""Look things up in a report, and make the cells of tables from them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from dashboard.blocks import Cell, Count, Score, Swatch, Table, Unit
from dashboard.marks import Mark, deal
from dashboard.wording import (
    BY_IMAGE,
    CHANCE,
    TITLES,
    TOO_SMALL,
    VERDICTS,
    in_sentence,
    in_units,
    when,
)
from fedsim.settings.sections import PERIOD
from fedsim.tasks import METRICS, TASKS, Task
from server.reporting.hospitals import ALONE
from server.reporting.reports import Report, first_turn
from server.reporting.wording import has_noise, headline_of, is_estimated, known_scores

FEWEST_CASES = 5
"""Of a diagnosis, for a share of them to be worth judging."""

_WITHIN = {key for task in TASKS.values() for key in task.site_means}
_VERDICTS = {"better": "better", "worse": "worse", "noise": "could be chance"}


def marks(report: Report) -> dict[str, Mark]:
    """`Runs.report` adds the hospitals of the runs before, which keep the marks that they had."""
    return deal([*report.get("hospitals_before", ()), report["order"]])


def hospitals(report: Report) -> dict[str, Swatch]:
    """In the run's order."""
    known = marks(report)
    return {name: Swatch(name, known[name].colour) for name in report["order"]}


def score(scores: Report, key: str) -> Score:
    value, interval = scores.get(key), scores["intervals"].get(key)
    if value is None and scores.get("units") == 0:
        return Score(None, note=TOO_SMALL if scores.get("estimated") else "not tested")
    if value is None and scores.get("sites_judged") == 0 and key in _WITHIN:
        return Score(None, note=TOO_SMALL)
    if value is None:
        return Score(None, note=scores["undefined"].get(key, "").rstrip("."))
    unit: Unit = "plain" if key in METRICS and not METRICS[key].is_share else "percent"
    return Score(value, interval, unit=unit, unsure=not interval)


def after_each_turn(report: Report, name: str, metric: str) -> list[Score]:
    return [score(stage["sites"][name], metric) for stage in report["stages"]]


def share(scores: Report, key: str, among: int, note: str = "") -> Score:
    """A score that is a share of `among` cases, which may be few even at a large hospital."""
    found = score(scores, key)
    if found.value is None:
        return found
    return replace(found, note=note, unsure=found.unsure or among < FEWEST_CASES)


def cases_tested(scores: Report) -> Count:
    are_grouped = scores["unit"] not in ("images", "cases")
    whose = [f"from {in_units(scores['units'], scores)}"] * are_grouped
    if scores["estimated"]:
        whose = [scores["unit"]] * (scores["unit"] != "patients")
    note = ", ".join(whose + [BY_IMAGE] * scores["split_by_image"])
    return Count(scores["n"], note, scores["estimated"])


def count(number: int, scores: Report) -> Cell:
    return Count(number, estimated=True) if scores.get("estimated") else number


def counts_what(scores: Report) -> str:
    """For the title over test counts."""
    return "patients" if scores.get("estimated") else "cases"


def rare(details: Report) -> list[str]:
    """The diagnoses that have test cases, but too few to judge."""
    classes = details.get("classes", {})
    return [name for name, found in classes.items() if 0 < found["n"] < FEWEST_CASES]


def swinging(report: Report, name: str) -> list[str]:
    """Those that count in a hospital's score all the same, as its run knows of no patients."""
    uncounted = report["stages"][-1]["sites"][name].get("too_few") is None
    return rare(report["details"]["sites"][name]) if uncounted else []


def change_cell(found: Report | None) -> Score | None:
    """One score's entry in a report's `changes`."""
    if found is None or found["difference"] is None:
        return None
    verdict = _VERDICTS.get(found["verdict"], "")
    return Score(found["difference"], found["interval"], verdict, "points", unsure=not verdict)


def before_and_after(report: Report, found: Report) -> list[Cell]:
    """The headline at two times, and then the change in each judged score."""
    main = found[headline_of(report)]
    differences = (change_cell(found.get(key)) for key in task_of(report).judged)
    return [Score(main["before"]), Score(main["after"]), *differences]


def change_table(
    report: Report, name: str, then: str, now: str, rows: Iterable[list[Cell]]
) -> Table:
    """Each row is a hospital and its cells `before_and_after`. `then` and `now` name the times."""
    main = TITLES[headline_of(report)]
    differences = (f"Change in {in_sentence(metric)}" for metric in task_of(report).judged)
    return Table(name, ["Hospital", f"{main} {then}", f"{main} {now}", *differences], list(rows))


def counts_before_and_after(found: Report) -> list[Cell]:
    """A share at two times, each with its errors where they are counted, and then its change."""

    def at(time: str) -> Score:
        if not (errors := found.get("missed")):
            return Score(found[time])
        among = errors.get(f"of_{time}", errors["of"])
        return Score(found[time], note=f"wrong for {errors[time]:,} of {among:,}")

    return [at("before"), at("after"), change_cell(found)]


def changes(report: Report, name: str, period: str, kind: str = "changes") -> Report:
    """By score or class, `on_joining` or `since_joining`. Empty if that has not happened."""
    return report["details"]["sites"][name][kind][period] or {}


def metrics_of(report: Report) -> list[str]:
    """Those that a chart can show, the one that leads first."""
    return list(dict.fromkeys([headline_of(report), *shown(report)]))


def shown(report: Report) -> list[str]:
    """The scores that stand beside a hospital."""
    return known_scores(report, task_of(report).shown)


def unplottable(report: Report, metric: str) -> list[str]:
    """The hospitals that were tested, but are too small ever to have this score's interval."""
    rows = {name: after_each_turn(report, name, metric) for name in report["order"]}
    return [
        name
        for name, row in rows.items()
        if any(found.unsure or found.note == TOO_SMALL for found in row)
        and not any(found.interval for found in row)
    ]


def task_of(report: Report) -> Task:
    return TASKS[report["task"]]


def is_joint(report: Report) -> bool:
    return bool(report["settings"]["schedule"] == "joint")


def is_alone(report: Report) -> bool:
    return bool(report["method"] == ALONE)


def joined(report: Report) -> list[str]:
    return [name for name in report["order"] if first_turn(report, name) <= len(report["stages"])]


def earlier(report: Report) -> list[str]:
    """The hospitals whose first turn has been followed by another."""
    return [name for name in report["order"] if first_turn(report, name) < len(report["stages"])]


def own_stage(report: Report, name: str) -> Report:
    stage: Report = report["stages"][first_turn(report, name) - 1]
    return stage


def has_returns(report: Report) -> bool:
    """Whether a hospital has more than one turn, be it one that is still to come."""
    return "turns" in report


def own_turn(report: Report) -> str:
    """What to call the turn from which a hospital's changes are counted."""
    return "first turn" if has_returns(report) else "turn"


def is_retested(report: Report) -> bool:
    """Whether all turns have the same test cases. A test with noise is paid for, and so stays."""
    changes = (each["change"] for each in report["lineage"])
    renewed = any(each and each["action"] in ("update", "erase") for each in changes)
    renewed = renewed or any(stage["added_by"] for stage in report["stages"])
    return not (renewed and has_noise(report) and is_estimated(report))


def on_chance(report: Report) -> str:
    """For a change from one of its turns to another."""
    return CHANCE if is_retested(report) else f"The test cases have changed in between. {VERDICTS}"


def turn_names(report: Report) -> list[str]:
    """One for each stage, those still to come included. No two are alike."""
    turns = report.get("turns") or report["order"]
    turns = ["All together"] * report["stages_planned"] if is_joint(report) else turns
    return [f"{name} (turn {n + 1})" if name in turns[:n] else name for n, name in enumerate(turns)]


class Moment(NamedTuple):
    """A place on a chart's axis of time: the model after one turn, or after several in a row."""

    label: str
    """No two are alike."""
    numbers: Sequence[int] = ()
    """Of the stages since the moment before. Empty if nothing has happened at this one."""

    def stages(self, report: Report) -> list[Report]:
        return [report["stages"][number - 1] for number in self.numbers]


def moments(report: Report) -> list[Moment]:
    """One for each model that was tested, and one for each turn that is still to come."""
    names, stages, found, since = turn_names(report), report["stages"], list[Moment](), 1
    updates = list(dict.fromkeys(stage["added_by"] for stage in stages if stage["added_by"]))
    dates = {name: when(site["joined"]) for name, site in report["sites"].items()}
    for number, stage in enumerate(stages, start=1):
        if not stage["scored"]:
            continue
        name, under = names[number - 1], stage["period"] or dates.get(names[number - 1])
        if stage["returning"] and stage["added_by"]:
            name = f"Update {updates.index(stage['added_by']) + 1}"
        elif stage["returning"] and since < number:
            name = f"Turns {since} to {number}"
        label = "\n".join(filter(None, [name, under]))
        label += f" (turn {number})" * any(label == each.label for each in found)
        found.append(Moment(label, range(since, number + 1)))
        since = number + 1
    later = (f"{name}\n{dates.get(name, '')}".rstrip("\n") for name in names[len(stages) :])
    return found + [Moment(label) for label in later]


def on_calendar(report: Report) -> bool:
    return any(stage["period"] and stage["scored"] for stage in report["stages"])


def timeline(report: Report) -> list[Moment]:
    """The `moments`; or in a run by the calendar each period, with its latest tested model.

    A period in which nothing was taught keeps its place, so that distances are true.
    """
    if not on_calendar(report):
        return moments(report)
    ends = defaultdict[str | None, list[int]](list)
    for moment in moments(report):
        if moment.numbers:
            ends[moment.stages(report)[-1]["period"]].extend(moment.numbers)
    starts = [stage["period_start"] for stage in report["stages"] if stage["period"]]
    kind = {"year": "Y", "quarter": "Q", "month": "M"}[report["settings"][PERIOD]]
    periods = [str(p).replace("Q", " Q") for p in pd.period_range(starts[0], starts[-1], freq=kind)]
    undated = [Moment("Undated", ends[None])] if None in ends else []
    return undated + [Moment(period, ends.get(period, ())) for period in periods]


def time_title(report: Report, *, calendar: bool = False) -> str:
    """For an axis of `moments`, or of periods."""
    if calendar:
        return "Taught with images up to"
    return "The model after" if has_returns(report) else "After the turn of"
