"""Add to a comparison's rows what each hospital gets, and what it gains over training alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from fedsim.errors import first_few
from fedsim.metrics.comparison import Paired, spread
from fedsim.metrics.intervals import mean_of
from fedsim.settings.files import flatten
from fedsim.tasks import TASKS, Task
from server.compare.design import Row
from server.compare.results.analysis import repeat_of, within_sites
from server.reporting.caveats import on_small
from server.reporting.hospitals import (
    ALONE,
    WORST,
    OutOfFold,
    mean_change,
    mean_changes,
    mean_class_changes,
    mean_gain,
    mean_scores,
)
from server.reporting.reports import Report, results_of
from server.reporting.results import Results
from server.store import Workspace

_Runs = dict[tuple[int, str], Results]
"""By seed and split."""
_Pairs = list[tuple[OutOfFold, OutOfFold]]


def add_hospitals(
    workspace: Workspace,
    table: Sequence[Report],
    groups: Mapping[str, Sequence[Report]],
    rows: Sequence[Row],
    score: str | None,
) -> list[str]:
    """`score` is the one that is tested, or None where no test score may show. Gives notes."""
    for entry in table:
        entry |= {"hospitals": None, "gain": None, "at_sites": None}
    if score is None or not any(groups.values()):
        return []
    task, folds = TASKS[rows[0].runs[0].task], rows[0].runs[0].split.folds
    runs = {
        label: {repeat_of(report): results_of(workspace, report["run"]) for report in reports}
        for label, reports in groups.items()
    }
    for row, entry in zip(rows, table, strict=True):
        own = runs[row.label]
        seeds = _seeds(own)
        scores = [seed.scores() for seed in seeds]
        entry["hospitals"] = mean_scores(scores) if scores else None
        if folds:
            _pool(entry["scores"], seeds, scores, task)
        if folds and entry["against_first"]:
            pairs, count = _paired(runs[rows[0].label], own)
            entry["against_first"] = _test(pairs, count, score, task) or entry["against_first"]
            entry["at_sites"] = _at_sites(pairs, task)
        if alone := _alone(row, rows):
            pairs, count = _paired(runs[alone], own)
            if gains := [now.gain(was) for was, now in pairs]:
                entry["gain"] = {"over": alone} | mean_gain(gains) | {"n": count}
    reports = [report for group in groups.values() for report in group]
    return _notes(table, rows, task, reports[0]["stages"][-1]["pooled"]["unit"])


def _seeds(runs: _Runs) -> list[OutOfFold]:
    by_seed = defaultdict(list)
    for (seed, _), results in runs.items():
        by_seed[seed].append(results)
    return [OutOfFold(folds) for folds in by_seed.values()]


def _pool(row: Report, seeds: Sequence[OutOfFold], scores: Sequence[Report], task: Task) -> None:
    """In place of the mean over folds, each of which may be too small to judge."""
    ends = [each["mean"] | seed.summary() for seed, each in zip(seeds, scores, strict=True)]
    for name in within_sites(task):
        values = [end[name]["score"] if name == WORST and end[name] else end[name] for end in ends]
        mean, deviation, _ = spread(values)
        row[name] |= {"mean": mean, "deviation": deviation, "by_seed": values}
    pooled = [seed.pooled() for seed in seeds]
    for name in (name for name in row if pooled and name in pooled[0]):
        given = [each[name] for each in pooled if each[name].value is not None]
        values = [each[name].value for each in pooled]
        mean, deviation, _ = spread(values)
        row[name] |= {"mean": mean, "deviation": deviation, "by_seed": values}
        row[name]["interval"] = mean_of(given, len(given)).interval


def _paired(before: _Runs, after: _Runs) -> tuple[_Pairs, int]:
    """Each seed's runs that pair, and how many those are in all."""
    shared = [key for key in after if key in before]
    old, new = (_seeds({key: runs[key] for key in shared}) for runs in (before, after))
    return list(zip(old, new, strict=True)), len(shared)


def _test(pairs: _Pairs, count: int, score: str, task: Task) -> Report | None:
    """Over patients. None for a score that the sites do not resample."""
    if score in task.site_means[:1]:
        changes = [now.gain(was)["mean"] for was, now in pairs]
    else:
        changes = [change for was, now in pairs if (change := now.pooled_change(was, score))]
    if not changes:
        return None
    change = mean_change(changes)
    test = Paired(change["difference"], change["interval"], change["p"], count)
    return test._asdict() | {"over": "patients", "paired": change["paired"]}


def _at_sites(pairs: _Pairs, task: Task) -> Report | None:
    if not pairs:
        return None
    return {
        "scores": mean_changes([now.changes(was) for was, now in pairs], task),
        "classes": mean_class_changes([now.class_changes(was) for was, now in pairs]),
    }


def _alone(row: Row, rows: Sequence[Row]) -> str | None:
    """The label of the row in which sites train alone, with the settings most like this one's."""
    own = flatten(row.runs[0].model_dump())

    def unlike(other: Row) -> int:
        return sum(own.get(k, v) != v for k, v in flatten(other.runs[0].model_dump()).items())

    alone = [other for other in rows if other.runs[0].method == ALONE != own["method"]]
    return min(alone, key=unlike).label if alone else None


def _notes(table: Sequence[Report], rows: Sequence[Row], task: Task, unit: str) -> list[str]:
    given = [entry["hospitals"]["sites"] for entry in table if entry["hospitals"]]
    seeds, notes = len({run.seed for run in rows[0].runs}), []
    if task.site_means:
        exact = any(row.runs[0].privacy.exact_counts for row in rows)
        scores = "Balanced accuracy and AUROC are" if exact else "Balanced accuracy is"
        notes.append(f"{scores} found within each site, and then averaged.")
    if rows[0].runs[0].split.folds:
        varies = ", and their deviation is that over seeds" if seeds > 1 else ""
        screens = any(row.runs[0].positive for row in rows)
        notes.append(
            f"Final scores and those within sites are of all folds' test cases together{varies}."
            + " Each fold's patients are flagged by that fold's own threshold." * screens
        )
    notes.append(
        f"In brackets and beside a gain, 95% intervals over {unit}."
        + " Seeds reuse them, so an interval is the mean of the seeds' own." * (seeds > 1)
    )
    if task.site_means:
        left_out = (text for sites in given for text in _left_out(sites, task, unit, seeds))
        notes += dict.fromkeys(left_out)
    if len(given[0]) > 1 and all(row.runs[0].method != ALONE for row in rows):
        notes.append(f"To see what each site gains by joining, add {ALONE} to --methods.")
    return notes


def _left_out(sites: Report, task: Task, unit: str, seeds: int) -> Iterator[str]:
    """Each seed draws another split, and so may leave out other classes and sites."""
    for sentence in on_small(sites, task, unit):
        yield sentence if seeds < 2 else f"In one seed or more: {sentence}"
    if some := [f"{name} ({s['seeds']})" for name, s in sites.items() if 0 < s["seeds"] < seeds]:
        yield f"Large enough to judge in only some of the seeds: {first_few(some, 30)}."
