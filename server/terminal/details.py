"""The tables under a report's summary: each class, missed cancers, and subgroups."""

from rich.console import Console
from rich.table import Table

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, print_whole
from fedsim.metrics.screening import threshold_text
from server.reporting.reports import Report
from server.reporting.wording import by_image, missing_from, percent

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
    pooled = report["details"]["pooled"]
    if "classes" in pooled:
        console.print(f"\nEach class, by the model's likeliest answer, in %{by_image(report)}")
        print_whole(console, _class_table(pooled["classes"]))
    for column, each in pooled["subgroups"].items():
        if each["groups"]:
            console.print(f"\nBy {column}, in %{by_image(report)}")
            print_whole(console, _subgroup_table(each, _OF_A_GROUP[report["task"]]))
        else:
            console.print(f"\nBy {column}: no group can be shown.")
        for sentence in missing_from(each):
            console.print(sentence)
    if pooled.get("screening"):
        console.print()
        _print_screening(console, report)


def _class_table(classes: Report) -> Table:
    table = new_table(["Class"], ["Cases", *_OF_A_CLASS, "PPV", "AUROC"])
    for name, scores in classes.items():
        table.add_row(
            *(name, str(scores["n"])),
            *(with_interval(scores, key) for key in _OF_A_CLASS.values()),
            *(percent(scores["ppv"]), percent(scores["auroc"])),
        )
    return table


def _subgroup_table(subgroups: Report, keys: dict[str, str]) -> Table:
    table = new_table(["Group"], ["Cases", *keys])
    table.add_column("From")
    for value, scores in subgroups["groups"].items():
        cells = (with_interval(scores, key) for key in keys.values())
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
    table = new_table(["Site"], ["Missed", "False alarms", *_OF_A_CLASS])
    rows = [(name, each["screening"]) for name, each in details["sites"].items()]
    for name, scores in (*rows, ("Together", pooled)):
        errors = (("missed", "positive"), ("false_alarms", "negative"))
        table.add_row(
            name,
            *(f"{scores[key]} of {scores[of]}" if scores[of] else "-" for key, of in errors),
            *(with_interval(scores, key) for key in _OF_A_CLASS.values()),
        )
    print_whole(console, table)
