"""The patients whom screening missed at one hospital, from turn to turn."""

from collections.abc import Iterator
from typing import NamedTuple

from dashboard.blocks import Blocks, Cell, Chart, Heading, Note, Notice, Sentences, Table
from dashboard.charts.curves import missed_curve
from dashboard.reading import (
    FEWEST_CASES,
    changes,
    is_alone,
    is_retested,
    on_calendar,
    own_turn,
    time_title,
    timeline,
)
from dashboard.views.diagnoses import screening_errors, screening_rates
from dashboard.wording import counted, diseases, errors_among, listed, target
from server.reporting.reports import Report, first_turn

_VERDICTS = {
    "better": "is an improvement by more than chance",
    "worse": "is a worsening by more than chance",
    "noise": "could be chance",
}


class _Test(NamedTuple):
    """The screening of a hospital's patients by one model."""

    label: str
    stage: int
    found: Report
    """Empty if that model was not tested at every hospital, and so has no threshold."""


def over_time(report: Report, name: str) -> Blocks:
    """For a task that screens. A run of one turn has no time to show."""
    if report["stages_planned"] < 2:
        return
    if not report["settings"]["positive"]:
        yield Heading("Missed cancers over time")
        yield Notice(
            "info",
            "This run does not say which diagnoses must not be missed. On a finished run, "
            "'fedsim score RUN --set positive=DIAGNOSIS' counts them without training again.",
        )
        return
    yield Heading(f"Missed over time: {diseases(report)}")
    every = {
        place: _Test(
            moment.label.replace("\n", ", "),
            moment.numbers[-1],
            moment.stages(report)[-1]["sites"][name]["screening"] or {},
        )
        for place, moment in enumerate(timeline(report))
        if moment.numbers
    }
    tests = {
        at: t
        for at, t in every.items()
        if t.found.get("missed") is not None and t.found["positive"]
    }
    if not tests:
        yield Notice("info", _why_none(report, [t.found for t in every.values() if t.found]))
        return
    yield Sentences(list(_in_short(report, name, [*tests.values()])))
    points = {at: _point(test.found) for at, test in tests.items() if _is_plotted(test.found)}
    if len(points) > 1:
        title = f"{next(iter(tests.values())).found['unit'].capitalize()} missed"
        chart = missed_curve(report, name, title, points)
        yield Chart(f"{title} at this hospital after each turn", chart)
        dashed = any(tests[at].stage < first_turn(report, name) for at in points)
        yield Note(
            "Lower is better. Vertical lines are 95% confidence intervals: how many misses to "
            "expect among as many others."
            + f" The curve is dashed until its own {own_turn(report)}."
            * dashed
        )
    when = time_title(report, calendar=on_calendar(report))
    header = [when, "Missed", "Sensitivity", "False alarms"]
    yield Table("missed", header, [_row(test) for test in tests.values()])
    lacking = [test.label for at, test in every.items() if at not in tests]
    yield Note(" ".join(_small_print(report, [*tests.values()], lacking)))


def _why_none(report: Report, screenings: list[Report]) -> str:
    if not (counts := [found for found in screenings if found["positive"] + found["negative"]]):
        rough = any(found["estimated"] for found in screenings)
        return (
            "There are too few test patients here for an estimate."
            if rough
            else ("No model has screened test patients here.")
        )
    if any(found["positive"] for found in counts):
        return "No model so far has had a threshold to screen by, so no misses are counted."
    if counts[-1]["estimated"]:
        return f"There are too few test patients with {diseases(report)} here for an estimate."
    return f"No test patient here has {diseases(report)}, so whether it is missed is unknown."


def _in_short(report: Report, name: str, tests: list[_Test]) -> Iterator[str]:
    turn, own, last = first_turn(report, name), own_turn(report), tests[-1]
    now = (
        "With the latest model"
        if last.stage == len(report["stages"])
        else (f"When it was last counted, after turn {last.stage}")
    )
    yield f"{now}, screening missed {_missed(last.found)} with {diseases(report)} here."
    before = [test for test in tests[:-1] if test.stage < turn]
    if before and last.stage >= turn:
        who = "the other hospitals' models" if is_alone(report) else "it"
        yield f"Before this hospital's {own}, {who} missed {_missed(before[-1].found)}."
    for test in (test for test in tests[:-1] if test.stage == turn):
        yield f"Just after this hospital's {own}, it missed {_missed(test.found)}."
        change = changes(report, name, "since_joining").get("patient_sensitivity")
        if (
            change
            and change["difference"]
            and change["verdict"]
            and last.stage == len(report["stages"])
        ):
            yield f"The change from then to now {_VERDICTS[change['verdict']]}."
    if not _is_plotted(last.found):
        yield "Those are too few to judge by."


def _small_print(report: Report, tests: list[_Test], lacking: list[str]) -> Iterator[str]:
    last = tests[-1].found
    yield (
        f"Each model has a threshold of its own, set to aim at a sensitivity of {target(last)} "
        "over the hospitals that had joined. Fewer misses may come with more false alarms."
    )
    if last["estimated"]:
        yield (
            "Each count is a separate estimate, so it can move while the model does not, and ~0 "
            "does not mean none."
        )
    if tests[1:] and not is_retested(report):
        yield "Each test is on the cases of its day."
    elif tests[1:]:
        yield "All are on the same test cases."
    if lacking:
        yield f"There is no count for {listed(map(repr, lacking), 'or')}."
    if left := report["stages_planned"] - len(report["stages"]):
        yield f"The run is {counted(left, 'turn')} short of its end."


def _missed(found: Report) -> str:
    return errors_among(found["missed"], found["positive"], found)


def _is_plotted(found: Report) -> bool:
    return bool(found["missed_interval"]) and found["positive"] >= FEWEST_CASES


def _point(found: Report) -> dict[str, float | str]:
    low, high = found["missed_interval"]
    return {"missed": found["missed"], "low": low, "high": high, "text": _missed(found)}


def _row(test: _Test) -> list[Cell]:
    errors, rates = screening_errors(test.found), screening_rates(test.found)
    return [test.label, errors["Missed"], rates["Sensitivity"], errors["False alarms"]]
