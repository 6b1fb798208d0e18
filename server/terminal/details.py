"""The tables under a report's summary: each class, subgroups, missed cancers, and changes."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, print_whole
from fedsim.metrics.screening import threshold_text
from fedsim.tasks import METRICS, TASKS
from server.reporting.reports import Report
from server.reporting.scores import SCREENED
from server.reporting.wording import (
    by_image,
    cells_of,
    count_text,
    counted_title,
    is_estimated,
    missing_from,
    percent,
    remarks,
    rows_of,
    titles_of,
    with_interval,
)

_SCREENING = {
    "sensitivity": "Screening: missed",
    "specificity": "Screening: false alarms",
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
    last, rows = report["stages"][-1]["pooled"] | pooled, rows_of(report)
    titles = [column.title for column in rows.columns]
    print_whole(console, new_table([rows.noun], titles, cells_of(report, rows, last)))
    if task.rows.note:
        console.print(task.rows.note)
    for sentence in remarks(report, report["stages"][-1]["pooled"]):
        console.print(sentence)
    for rows in task.further(last):
        console.print(f"\n{rows.heading}{by_image(report)}")
        print_whole(console, new_table([rows.noun], titles_of(rows), cells_of(report, rows, last)))
        console.print(rows.note, soft_wrap=False)
    for column, each in pooled["subgroups"].items():
        if each["groups"]:
            console.print(f"\nBy {column}, in %{by_image(report)}")
            print_whole(console, _subgroup_table(report, each, task.pooled))
        else:
            console.print(f"\nBy {column}: no group can be shown.")
        for sentence in missing_from(each):
            console.print(sentence)
    if pooled.get("screening"):
        console.print()
        _print_screening(console, report)


def _subgroup_table(report: Report, subgroups: Report, keys: tuple[str, ...]) -> Table:
    table = new_table(["Group"], [counted_title(report), *(METRICS[key].short for key in keys)])
    table.add_column("From")
    for value, scores in subgroups["groups"].items():
        cells = (with_interval(scores, key) for key in keys)
        table.add_row(value, count_text(report, scores["n"]), *cells, first_few(scores["sites"], 4))
    if subgroups["withheld"]:
        table.add_row("In no row", count_text(report, subgroups["withheld"]), style="dim")
    return table


def _print_screening(console: Console, report: Report) -> None:
    details = report["details"]
    pooled = details["pooled"]["screening"]
    title = f"{pooled['unit'].capitalize()} with {' or '.join(report['settings']['positive'])}"
    if (threshold := pooled["threshold"]) is None:
        console.print(f"{title}: {pooled['undefined']['threshold']}")
        return
    found = "was set to find" if is_estimated(report) else "found at least"
    console.print(
        f"{title}, flagged from a probability of {threshold_text(threshold)},\nwhich {found} "
        f"{100 * pooled['target_sensitivity']:.4g}% of them in validation{by_image(report)}"
    )
    table = new_table(["Site"], ["Missed", "False alarms", *map(str.capitalize, SCREENED)])
    errors = SCREENED.values()
    rows = [(name, each["screening"]) for name, each in details["sites"].items()]
    for name, scores in (*rows, ("Together", pooled)):
        counts = ((count_text(report, scores[key]), scores[of]) for key, of in errors)
        table.add_row(
            name,
            *(f"{wrong} of {among}" if among else "-" for wrong, among in counts),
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
                moved = change["difference"] or is_estimated(report)
                verdict = _VERDICTS[change["verdict"]] if moved else "level"
                table.add_row(f"  {title}", *_ends(change), _points(change), verdict)
        print_whole(console, table)
    if unseen := [name for name, site in sites.items() if site["history"]["state"] == "untested"]:
        console.print(f"The latest model was not tested at {first_few(unseen, 20)}.")


def _changes(report: Report, site: Report) -> Iterator[tuple[str, Report]]:
    """Beside the overall scores: the positive classes, and any other that is clearly worse."""
    changes, positive = site["changes"]["since_joining"], report["settings"]["positive"]
    task = TASKS[report["task"]]
    titles = {key: METRICS[key].short for key in task.judged}
    for score, errors in _SCREENING.items():
        titles[f"patient_{score}"] = f"Screening: {score}" if is_estimated(report) else errors
    for key, title in titles.items():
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
