"""Runs side by side. Those that differ only in their seed or fold count as repeats."""

import json
from collections import defaultdict
from collections.abc import Sequence

from dashboard.blocks import Blocks, Cell, Chart, Heading, Note, Notice, Score, Table
from dashboard.charts.dots import spread_chart
from dashboard.reading import before_and_after, change_table, hospitals, task_of
from dashboard.runs import settings_of
from dashboard.wording import CHANCE, EVERYONE, TITLES, WORSE, in_sentence, labelled, method_title
from fedsim.metrics.comparison import spread
from fedsim.privacy.guarantee import in_short
from server.reporting.hospitals import FORGETTING
from server.reporting.reports import Report
from server.reporting.wording import has_fingerprints, headline_of, is_estimated

PAIRED = Heading("This run against another, hospital by hospital")

_REPEATING = ("seed", "split.seed", "split.fold")
_NOT_OF_THE_MODEL = (
    *("positive", "negative", "target_sensitivity", "subgroups", "save_case_scores"),
    *("absence.deadline", "absence.policy", "privacy.classes", "privacy.subgroup_values"),
)


def side_by_side(report: Report, runs: Sequence[Report]) -> Blocks:
    """`runs` are finished, and of the report's task."""
    if not any(run["run"] != report["run"] for run in runs):
        yield Notice(
            "info", "There is no other finished run of this task and data to compare with."
        )
        return
    groups, task = _groups(runs, report["run"]), task_of(report)
    metrics = [metric for metric in task.judged if _values(runs, task.summary_key(metric))]
    yield from _warnings(groups)
    titles = {run["run"]: title for title, group in groups.items() for run in group}
    own = titles.get(report["run"])
    for metric in metrics:
        rows = {title: _values(group, task.summary_key(metric)) for title, group in groups.items()}
        where = "within a hospital" if metric in task.site_means else "over all hospitals"
        yield Heading(f"{TITLES[metric]} at the end, {where}")
        yield Chart(f"{TITLES[metric]} of each run", spread_chart(rows, TITLES[metric], own))
    yield Note(
        "A small dot is a run, and a large one the mean of its repeats. The line spans one "
        "standard deviation either way. It shows how much repeats vary, and is no test of a gap: "
        "'fedsim compare' makes one."
    )
    keys = {task.summary_key(metric): TITLES[metric] for metric in metrics}
    within = any(metric in task.site_means for metric in metrics)
    keys[FORGETTING if within else "forgetting"] = "Lost to forgetting"
    means: list[list[Cell]] = [
        [title, len(group), *(_mean(group, key) for key in keys), _privacy(group[0])]
        for title, group in groups.items()
    ]
    yield Table("methods", ["Method", "Runs", *keys.values(), "Privacy"], means)
    yield Note(
        "Forgetting is how far the earlier hospitals ended, on average, below their best "
        f"{in_sentence(task.headline if within else task.main)} before the last turn. Lower is "
        "better, but a gain at one hospital cancels a loss at another."
    )


def paired(report: Report, before: Report, after: Report, found: Report | None) -> Blocks:
    """`found` is the change from the run `before` to the run `after`. One of them is `report`."""
    if found is None:
        yield Notice("info", "These two runs cannot be compared case by case.")
        return
    main = headline_of(report)
    places: list[tuple[Cell, Report]] = [
        *((hospital, found["sites"].get(name)) for name, hospital in hospitals(report).items()),
        (EVERYONE, found["pooled"]),
    ]
    old, new = (
        "this run" if r["run"] == report["run"] else "the other run" for r in (before, after)
    )
    rows = ([at, *before_and_after(report, each)] for at, each in places if each and each.get(main))
    yield change_table(report, "against", f"in {old}", f"in {new}", rows)
    yield Note(
        f"The change is from {old}, {method_title(before['method'])}, to {new}, "
        f"{method_title(after['method'])}. {CHANCE}"
    )


def _privacy(run: Report) -> str:
    return in_short(run["privacy"]) + "; scores are estimates" * is_estimated(run)


def _groups(runs: Sequence[Report], own_run: str) -> dict[str, list[Report]]:
    """Titled by the method, and by whatever else tells its groups apart."""
    alike: dict[str, dict[tuple[int, str], Report]] = defaultdict(dict)
    for run in runs:
        # The same run twice is no repeat: counting it would shrink the spread.
        repeat = run["seed"], run["fingerprints"]["split"]
        repeats = alike[json.dumps(_traits(run), sort_keys=True)]
        if repeats.get(repeat, {}).get("run") != own_run:
            repeats[repeat] = run
    groups = [list(repeats.values()) for repeats in alike.values()]
    traits = [_traits(group[0]) for group in groups]
    titles = []
    for own, group in zip(traits, groups, strict=True):
        method = method_title(own["method"])
        peers = [other for other in traits if method_title(other["method"]) == method]
        peers = [peer for peer in peers if peer["privacy"] == own["privacy"]]
        keys = [key for key in own if any(peer.get(key) != own[key] for peer in peers)]
        keys = [key for key in keys if key != "worse"]
        if "data" not in keys and any(_other_data(own, other) for other in traits):
            keys.append("data")
        facts = [f"{key} {own[key]}" for key in keys if (key, own[key]) != ("from", None)]
        facts += [WORSE.lower()] * own["worse"]
        titles.append(labelled(", ".join([method, *own["privacy"], *facts]), group[0]))
    return dict(zip(titles, groups, strict=True))


def _traits(run: Report) -> Report:
    ignored = (*_REPEATING, *_NOT_OF_THE_MODEL)
    settings = {key: value for key, value in settings_of(run).items() if key not in ignored}
    data = run["federation"] + f" ({run['fingerprints']['data'][:6]})" * has_fingerprints(run)
    privacy = ["estimated"] * is_estimated(run)
    if (epsilon := run["privacy"]["epsilon"]) is not None:
        privacy.insert(0, f"epsilon {epsilon:g}")
    return settings | {
        "data": data,
        "from": run["parent"],
        "privacy": privacy,
        "worse": run["worse"],
    }


def _other_data(one: Report, other: Report) -> bool:
    """A federation's name without a fingerprint stands for any of its versions."""
    short, long = sorted((one["data"], other["data"]), key=len)
    return bool(long != short and not long.startswith(f"{short} ("))


def _warnings(groups: dict[str, list[Report]]) -> Blocks:
    def differ(key: str) -> bool:
        return len({frozenset(run["fingerprints"][key] for run in group) for group in known}) > 1

    known = [group for group in groups.values() if has_fingerprints(group[0])]
    if len(known) < len(groups):
        yield Notice(
            "warning",
            "Where test counts have noise, hospitals send no fingerprint of their data. So nothing "
            "shows that those runs used the same cases as any other.",
        )
    if differ("data"):
        yield Notice(
            "warning",
            "These runs used different images or labels, so their scores cannot be compared.",
        )
    elif differ("split"):
        yield Notice(
            "warning",
            "These runs were not all tested on the same cases, so part of any gap is luck.",
        )


def _values(runs: Sequence[Report], key: str) -> list[float]:
    return [run["summary"][key] for run in runs if run["summary"][key] is not None]


def _mean(runs: Sequence[Report], key: str) -> Score:
    mean, deviation, _ = spread(_values(runs, key))
    note = "" if deviation is None else f"SD {100 * deviation:.1f} points"
    return Score(mean, note=note, unit="points" if key in (FORGETTING, "forgetting") else "percent")
