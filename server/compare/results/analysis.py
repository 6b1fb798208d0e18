"""Sum up groups of finished runs, and test each against the first. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedsim.errors import InputError, suggest
from fedsim.metrics.comparison import holm, paired_test, spread
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS, Task
from server.reporting.hospitals import FORGETTING, SCREENING, WORST
from server.reporting.reports import Report

_OF_EVERY_TASK = (
    *("site_mean", "worst_site", "forgetting", "backward_transfer", "forward_transfer"),
    *("before_joining", "router_accuracy", "trainable_parameters", "active_parameters"),
    *("bytes_sent", "seconds"),
)


def score_names(rows: Sequence[Settings], validation: bool) -> list[str]:
    """For rows with these settings. With `validation`, none of the scores has seen a test case."""
    task = TASKS[rows[0].task]
    final = [f"average_{task.main}", *(f"final_{key}" for key in task.final)]
    final += [*task.site_means[:1], *task.compared]
    within = within_sites(task)[1:]
    chosen = [f"validation_{name}" for name in task.validation]
    screening = SCREENING if any(row.positive for row in rows) else ()
    tested = [*final, *_OF_EVERY_TASK, *chosen, *screening, *within, "stored_parameters"]
    return chosen if validation else tested


def within_sites(task: Task) -> list[str]:
    """The scores that are found within each site, and over folds from their counts together."""
    return [*task.site_means, WORST, FORGETTING] if task.site_means else []


def choose_score(given: str | None, rows: Sequence[Settings], validation: bool) -> str:
    """The one to test."""
    task, names = TASKS[rows[0].task], score_names(rows, validation)
    on_validation = validation or (given or "").startswith("validation_")
    if on_validation and any(row.privacy.guarded for row in rows):
        raise InputError(
            "With privacy.epsilon or privacy.exact_counts=false, sites send no validation scores. "
            "Tune without those settings, or compare test scores."
        )
    if given is not None and given not in names:
        advice = suggest(given, names)
        if given in SCREENING and "positive" not in task.idle and not validation:
            advice = "Name the malignant classes, as in --set positive=malignant."
        raise InputError(f"--score names '{given}', which is no score here. {advice}")
    return given or (names[0] if validation else task.summary_key(task.headline))


def repeat_of(report: Report) -> tuple[int, str]:
    """Runs are paired if they have the same seed and the same split."""
    return report["seed"], report["fingerprints"]["split"]


def side_by_side(
    groups: Mapping[str, Sequence[Report]], score: str, names: Sequence[str]
) -> list[Report]:
    """A row for each group of reports, with the spread of `names` and a test of `score`."""
    by_repeat = [{repeat_of(r): _value(r, score) for r in reports} for reports in groups.values()]
    tests = [
        paired_test((by_repeat[0].get(repeat), value) for repeat, value in own.items())
        for own in by_repeat[1:]
    ]
    against: list[Report | None] = [test._asdict() | {"over": "runs"} for test in tests]
    return [
        {
            "label": label,
            "runs": [report["run"] for report in reports],
            "seeds": [report["seed"] for report in reports],
            "folds": [report["fold"] and report["fold"]["number"] for report in reports],
            "scores": {name: _summed_up([_value(r, name) for r in reports]) for name in names},
            "against_first": test,
        }
        for (label, reports), test in zip(groups.items(), [None, *against], strict=True)
    ]


def correct(table: Sequence[Report]) -> None:
    """Give each row's test its p, corrected for the number of rows."""
    tests = [row["against_first"] for row in table[1:]]
    for test, corrected in zip(tests, holm([test["p"] for test in tests]), strict=True):
        test["corrected_p"] = corrected


def curve(reports: Sequence[Report]) -> list[Report]:
    """The accuracy or Dice at the sites so far, after each stage."""
    stages = ([s["pooled"][TASKS[r["task"]].main] for s in r["stages"]] for r in reports)
    return [_summed_up(list(values)) for values in zip(*stages, strict=True)]


def _summed_up(values: list[float | None]) -> Report:
    mean, deviation, _ = spread(values)
    return {"mean": mean, "deviation": deviation, "values": values}


def _value(report: Report, name: str) -> float | None:
    value: Any = report["summary"].get(name)
    if name.startswith("validation_"):
        value = report["stages"][-1]["validation"].get(name.removeprefix("validation_"))
    elif name.startswith("average_") and report["settings"]["schedule"] == "joint":
        value = None  # One stage's score is no mean over a growing federation.
    elif name in SCREENING:
        screening = report["details"]["pooled"]["screening"]
        value = screening and screening[name.removeprefix("patient_")]
    elif name == "seconds":
        value = sum(report["seconds"])
    elif name in ("worst_site", WORST):
        value = value and value["score"]
    return None if value is None else float(value)
