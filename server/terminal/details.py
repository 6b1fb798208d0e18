"""The tables under a report's summary: each class, missed cancers, and subgroups."""

from rich.console import Console
from rich.table import Table

from fedsim.console import new_table, print_whole
from server.reports import Report
from server.terminal.wording import percent

_OF_A_CLASS = {"Sensitivity": "sensitivity", "Specificity": "specificity"}
_OF_A_GROUP = {
    "classification": {"Accuracy": "accuracy", "Balanced": "balanced_accuracy"},
    "segmentation": {"Dice": "dice"},
}


def with_interval(scores: Report, key: str) -> str:
    interval = scores["intervals"].get(key)
    bounds = f" ({100 * interval[0]:.0f}-{100 * interval[1]:.0f})" if interval else ""
    return percent(scores[key]) + bounds


def print_details(console: Console, report: Report) -> None:
    details = report["details"]
    pooled, tables = details["pooled"], []
    if "classes" in pooled:
        tables.append(_class_table(pooled["classes"]))
    tables += [
        _subgroup_table(column, each, _OF_A_GROUP[report["task"]])
        for column, each in pooled["subgroups"].items()
    ]
    for table in tables:
        console.print()
        print_whole(console, table)
    if pooled.get("screening"):
        console.print()
        _print_screening(console, details, report["settings"]["positive"])


def _class_table(classes: Report) -> Table:
    table = new_table(["Class"], ["Cases", *_OF_A_CLASS, "PPV", "AUROC"])
    for name, scores in classes.items():
        table.add_row(
            *(name, str(scores["n"])),
            *(with_interval(scores, key) for key in _OF_A_CLASS.values()),
            *(percent(scores["ppv"]), percent(scores["auroc"])),
        )
    return table


def _subgroup_table(column: str, subgroups: Report, keys: dict[str, str]) -> Table:
    table = new_table([f"By {column}"], ["Cases", *keys])
    for value, scores in subgroups["groups"].items():
        table.add_row(value, str(scores["n"]), *(with_interval(scores, k) for k in keys.values()))
    if subgroups["withheld"]:
        table.add_row("Blank, or too few to tell", str(subgroups["withheld"]), style="dim")
    return table


def _print_screening(console: Console, details: Report, positive: list[str]) -> None:
    pooled = details["pooled"]["screening"]
    title = f"Patients with {' or '.join(positive)}"
    if pooled["threshold"] is None:
        console.print(f"{title}: {pooled['undefined']['threshold']}")
        return
    console.print(
        f"{title}, flagged from a probability of {pooled['threshold']:.2g}, which found at least "
        f"{pooled['target_sensitivity']:.0%} of them in validation"
    )
    table = new_table(["Site"], ["Missed", "False alarms", *_OF_A_CLASS])
    rows = [(name, each["screening"]) for name, each in details["sites"].items()]
    for name, scores in (*rows, ("Together", pooled)):
        table.add_row(
            name,
            f"{scores['missed']} of {scores['positive']}",
            f"{scores['false_alarms']} of {scores['negative']}",
            *(with_interval(scores, key) for key in _OF_A_CLASS.values()),
        )
    print_whole(console, table)
