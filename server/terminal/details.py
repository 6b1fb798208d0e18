"""The tables under a report's summary: each class, subgroups, missed cancers, and changes."""

from collections.abc import Callable, Iterator

from rich.console import Console
from rich.table import Table

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, print_whole
from fedsim.metrics.screening import threshold_text
from fedsim.tasks import METRICS, TASKS, Rows
from server.reporting.reports import Report
from server.reporting.scores import SCREENED
from server.reporting.wording import by_image, missing_from, percent, with_interval

_CELLS: dict[str, Callable[[Report, str], str]] = {
    "count": lambda row, key: str(row[key]),
    "score": lambda row, key: percent(row[key]),
    "interval": with_interval,
}
_SCREENING = {
    "patient_sensitivity": "Screening: missed",
    "patient_specificity": "Screening: false alarms",
}
_VERDICTS = {
    "better": "better",
    "worse": "worse",
    "noise": "may be chance",
    None: "too few to tell",
}


def print_details(console: Console, report: Report) -> None:
    task, pooled = TASKS[report["task"]], report["details"]["pooled"]
    console.print(f"\n{task.rows.heading}, in %{by_image(report)}")
    print_whole(console, _row_table(task.rows, report["stages"][-1]["pooled"] | pooled))
    if task.rows.note:
        console.print(task.rows.note)
    for sentence in task.remarks(report["stages"][-1]["pooled"]):
        console.print(sentence)
    for column, each in pooled["subgroups"].items():
        if each["groups"]:
            console.print(f"\nBy {column}, in %{by_image(report)}")
            print_whole(console, _subgroup_table(each, task.pooled))
        else:
            console.print(f"\nBy {column}: no group can be shown.")
        for sentence in missing_from(each):
            console.print(sentence)
    if pooled.get("screening"):
        console.print()
        _print_screening(console, report)


def _row_table(rows: Rows, scores: Report) -> Table:
    table = new_table([rows.noun], [column.title for column in rows.columns])
    for name, row in scores[rows.key].items():
        table.add_row(name, *(_CELLS[form](row, key) for _, key, form in rows.columns))
    return table


def _subgroup_table(subgroups: Report, keys: tuple[str, ...]) -> Table:
    table = new_table(["Group"], ["Cases", *(METRICS[key].short for key in keys)])
    table.add_column("From")
    for value, scores in subgroups["groups"].items():
        cells = (with_interval(scores, key) for key in keys)
        table.add_row(value, str(scores["n"]), *cells, first_few(scores["sites"], 4))
    if subgroups["withheld"]:
        table.add_row("In no row", str(subgroups["withheld"]), style="dim")
    return table


def _print_screening(console: Console, report: Report) -> None:
    details = report["details"]
    pooled = details["pooled"]["screening"]
    title = f"{pooled['unit'].capitalize()} with {' or '.join(report['settings']['positive'])}"
    if (threshold := pooled["threshold"]) is None:
        console.print(f"{title}: {pooled['undefined']['threshold']}")
        return
    console.print(
        f"{title}, flagged from a probability of {threshold_text(threshold)},\nwhich found at "
        f"least {100 * pooled['target_sensitivity']:.4g}% of them in validation{by_image(report)}"
    )
    table = new_table(["Site"], ["Missed", "False alarms", *map(str.capitalize, SCREENED)])
    errors = SCREENED.values()
    rows = [(name, each["screening"]) for name, each in details["sites"].items()]
    for name, scores in (*rows, ("Together", pooled)):
        table.add_row(
            name,
            *(f"{scores[key]} of {scores[of]}" if scores[of] else "-" for key, of in errors),
            *(with_interval(scores, key) for key in SCREENED),
        )
    print_whole(console, table)


def print_changes(console: Console, report: Report) -> None:
    """Whether the model got worse at a site after its own turn."""
    sites = report["details"]["sites"]
    compared = [name for name, site in sites.items() if site["history"]["state"] == "compared"]
    rows = {name: found for name in compared if (found := [*_changes(report, sites[name])])}
    if rows:
        console.print(f"\nSince each site's own turn, in %{by_image(report, compared)}")
        table = new_table(["Site"], ["Then", "Now", "Change", "Verdict"])
        for name, changes in rows.items():
            table.add_row(name)
            for title, change in changes:
                verdict = _VERDICTS[change["verdict"]] if change["difference"] else "level"
                table.add_row(f"  {title}", *_ends(change), _points(change), verdict)
        print_whole(console, table)
    if unseen := [name for name, site in sites.items() if site["history"]["state"] == "untested"]:
        console.print(f"The latest model was not tested at {first_few(unseen, 20)}.")


def _changes(report: Report, site: Report) -> Iterator[tuple[str, Report]]:
    """Beside the overall scores: the positive classes, and any other that is clearly worse."""
    changes, positive = site["changes"]["since_joining"], report["settings"]["positive"]
    task = TASKS[report["task"]]
    for key, title in ({key: METRICS[key].short for key in task.judged} | _SCREENING).items():
        if key in changes and changes[key]["difference"] is not None:
            yield title, changes[key]
    for name, change in site["class_changes"]["since_joining"].items():
        if name in positive or change["verdict"] == "worse":
            score = METRICS[task.rows.scores[0]].title
            yield f"{name}: other answer" if "missed" in change else f"{score} of {name}", change


def _ends(change: Report) -> list[str]:
    if missed := change.get("missed"):
        earlier = missed.get("of_before", missed["of"])
        return [f"{missed['before']} of {earlier}", f"{missed['after']} of {missed['of']}"]
    return [percent(change["before"]), percent(change["after"])]


def _points(change: Report) -> str:
    """Where errors are counted, the change in their share."""
    scale = -100 if "missed" in change else 100
    bounds = sorted(scale * bound for bound in change["interval"] or ())
    digits = int(max(map(abs, bounds), default=1) < 1)
    interval = " ({:+z.{d}f} to {:+z.{d}f})".format(*bounds, d=digits) if bounds else ""
    return f"{scale * change['difference']:+z.1f}{interval}"
