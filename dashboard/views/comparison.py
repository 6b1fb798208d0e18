"""Runs side by side. Those that differ only in their seed or fold count as repeats."""

import json
from collections import defaultdict
from collections.abc import Sequence

from dashboard.blocks import Blocks, Cell, Chart, Command, Heading, Note, Notice, Score, Table
from dashboard.charts.dots import Repeats, spread_chart
from dashboard.colours import hospitals
from dashboard.reading import main_metric
from dashboard.views.findings import JUDGED
from dashboard.views.hospital import CHANCE, before_and_after
from dashboard.wording import EVERYONE, TITLES, in_sentence, method_title
from fedsim.metrics.comparison import spread
from fedsim.overrides import flatten
from server.reports import Report
from server.store.workspace import Workspace
from server.terminal.wording import command_line

PAIRED = Heading("This run against another, hospital by hospital")

_REPEATING = ("seed", "split.seed", "split.fold")
_NOT_OF_THE_MODEL = (
    *("positive", "target_sensitivity", "subgroups", "save_case_scores"),
    *("absence.deadline", "absence.policy"),
)


def side_by_side(report: Report, runs: Sequence[Report], workspace: Workspace) -> Blocks:
    """`runs` are finished, and of the report's task."""
    if not any(run["run"] != report["run"] for run in runs):
        yield Notice("info", "There is no other finished run to compare this one with.")
        yield Note("To see what each hospital would achieve alone, run this with the same data:")
        yield Command(command_line(workspace, "run", "--data", "FOLDER", "--method", "local"))
        return
    groups, metrics = _groups(runs), JUDGED[report["task"]]
    yield from _warnings(groups)
    traits = _traits(report)
    own = next((title for title, group in groups.items() if _traits(group[0]) == traits), None)
    for metric in metrics:
        rows = [_repeats(title, group, f"final_{metric}") for title, group in groups.items()]
        yield Heading(f"{TITLES[metric]} at the end, over all hospitals")
        yield Chart(f"{TITLES[metric]} of each run", spread_chart(rows, TITLES[metric], own))
    yield Note(
        "A small dot is a run, and a large one the mean of its repeats. The line spans one "
        "standard deviation either way: a gap smaller than that may be luck."
    )
    keys = {f"final_{metric}": TITLES[metric] for metric in metrics} | {
        "forgetting": "Lost to forgetting"
    }
    yield Table(
        "methods",
        ["Method", "Runs", *keys.values()],
        [
            [title, len(group), *(_mean(_repeats(title, group, key), key) for key in keys)]
            for title, group in groups.items()
        ],
    )
    yield Note(
        "Forgetting is how far the earlier hospitals ended below their best: lower is better."
    )


def paired(report: Report, found: Report | None) -> Blocks:
    if found is None:
        yield Notice("info", "These two runs cannot be compared case by case.")
        return
    main, metrics = main_metric(report), JUDGED[report["task"]]
    places: list[tuple[Cell, Report]] = [
        *((hospital, found["sites"].get(name)) for name, hospital in hospitals(report).items()),
        (EVERYONE, found["pooled"]),
    ]
    yield Table(
        "against",
        ["Hospital", f"{TITLES[main]} in the other run", f"{TITLES[main]} in this run"]
        + [f"Change in {in_sentence(metric)}" for metric in metrics],
        [
            [place, *before_and_after(report, each)]
            for place, each in places
            if each and each.get(main)
        ],
    )
    yield Note(CHANCE)


def _groups(runs: Sequence[Report]) -> dict[str, list[Report]]:
    """Titled by the method, and by whatever else tells its groups apart."""
    alike: dict[str, dict[tuple[int, str], Report]] = defaultdict(dict)
    for run in runs:
        # The same run twice is no repeat: counting it would shrink the spread.
        repeat = run["seed"], run["fingerprints"]["split"]
        alike[json.dumps(_traits(run), sort_keys=True)][repeat] = run
    groups = [list(repeats.values()) for repeats in alike.values()]
    traits = [_traits(group[0]) for group in groups]
    titles = []
    for own in traits:
        method = method_title(own["method"])
        peers = [other for other in traits if method_title(other["method"]) == method]
        keys = [key for key in own if any(peer.get(key) != own[key] for peer in peers)]
        if "data" not in keys and any(other["data"] != own["data"] for other in traits):
            keys.append("data")
        titles.append(", ".join([method, *(f"{k} {own[k]}" for k in keys)]))
    return dict(zip(titles, groups, strict=True))


def _traits(run: Report) -> Report:
    ignored = (*_REPEATING, *_NOT_OF_THE_MODEL)
    settings = {key: value for key, value in flatten(run["settings"]).items() if key not in ignored}
    return settings | {"data": f"{run['federation']} ({run['fingerprints']['data'][:6]})"}


def _warnings(groups: dict[str, list[Report]]) -> Blocks:
    def differ(key: str) -> bool:
        sets = {frozenset(run["fingerprints"][key] for run in group) for group in groups.values()}
        return len(sets) > 1

    if differ("data"):
        yield Notice(
            "warning",
            "These runs used different images or labels, so their scores cannot be compared.",
        )
    elif differ("split"):
        yield Notice(
            "warning",
            "These runs were not all tested on the same patients, so part of any gap is luck.",
        )


def _repeats(title: str, runs: Sequence[Report], key: str) -> Repeats:
    values = [run["summary"][key] for run in runs if run["summary"][key] is not None]
    mean, deviation, _ = spread(values)
    return Repeats(title, values, mean, deviation)


def _mean(repeats: Repeats, key: str) -> Score:
    note = "" if repeats.deviation is None else f"SD {100 * repeats.deviation:.1f} points"
    return Score(repeats.mean, note=note, unit="points" if key == "forgetting" else "percent")
