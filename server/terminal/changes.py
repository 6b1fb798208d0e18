"""Whether the model got worse at a site after its own turn."""

from collections.abc import Iterator

from rich.console import Console

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, print_whole
from server.reporting.reports import Report
from server.reporting.wording import by_image, percent

_SCORES = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced", "dice": "Dice"}
_SCREENED = {
    "patient_sensitivity": "Screening: missed",
    "patient_specificity": "Screening: false alarms",
}
_VERDICTS = {
    "better": "better",
    "worse": "worse",
    "noise": "may be chance",
    None: "too few to tell",
}


def print_changes(console: Console, report: Report) -> None:
    sites = report["details"]["sites"]
    compared = [name for name, site in sites.items() if site["history"]["state"] == "compared"]
    rows = {name: found for name in compared if (found := [*_rows(report, sites[name])])}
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


def _rows(report: Report, site: Report) -> Iterator[tuple[str, Report]]:
    """Beside the overall scores: the positive classes, and any other that is clearly worse."""
    changes, positive = site["changes"]["since_joining"], report["settings"]["positive"]
    for key, title in (_SCORES | _SCREENED).items():
        if key in changes and changes[key]["difference"] is not None:
            yield title, changes[key]
    for name, change in site["class_changes"]["since_joining"].items():
        if name in positive or change["verdict"] == "worse":
            yield f"{name}: other answer" if "missed" in change else f"Dice of {name}", change


def _ends(change: Report) -> list[str]:
    if missed := change.get("missed"):
        earlier = missed.get("of_before", missed["of"])
        return [f"{missed['before']} of {earlier}", f"{missed['after']} of {missed['of']}"]
    return [percent(change["before"]), percent(change["after"])]


def _points(change: Report) -> str:
    """Where errors are counted, the change in their share."""
    scale = -100 if "missed" in change else 100
    bounds = sorted(scale * bound for bound in change["interval"] or ())
    interval = " ({:+z.0f} to {:+z.0f})".format(*bounds) if bounds else ""
    return f"{scale * change['difference']:+z.1f}{interval}"
