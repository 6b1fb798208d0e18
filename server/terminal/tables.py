"""Reports and lists of runs as tables."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedsim.console import new_table, plain_console, print_whole
from fedsim.errors import first_few
from server.reports import Report
from server.store.workspace import Workspace
from server.terminal.wording import command_line, percent


def print_report(report: Report, workspace: Workspace) -> None:
    console = plain_console()
    console.print(f"\n{_federation(report)}", style="bold")
    console.print(f"Run {report['run']}, {report['status']}")
    if settings := report["settings"]:
        console.print("Method {method}, schedule {schedule}, seed {seed}".format_map(settings))
    if report["stages"]:
        _print_stages(console, report)
    if report["summary"]["final_accuracy"] is not None:
        _print_summary(console, report["summary"])
    console.print()
    for name, site in report["sites"].items():
        if site["withheld"]:
            console.print(
                f"{name} withheld {', '.join(site['withheld'])} from training: fewer than "
                f"{report['settings']['min_class_size']} training cases. Test cases still count."
            )
        if site["left_out"]:
            counts = ", ".join(f"{n} {reason}" for reason, n in site["left_out"].items())
            console.print(f"{name} left out {counts}. 'fedsim check' names them.")
        if not site["splits"]["test"]:
            console.print(f"{name} has no test case, so it has no score.")
    if unnamed := [name for name, site in report["sites"].items() if site["without_patient_id"]]:
        console.print(
            f"Cases without a patient id were split by image at {first_few(unnamed)}. "
            "If a patient has several, the scores are inflated."
        )
    if report["error"]:
        console.print(report["error"])
    if report["status"] in ("failed", "interrupted"):
        console.print(f"Resume it: {command_line(workspace, 'run', '--resume', report['run'])}")
    console.print(f"See the curves: {command_line(workspace, 'dashboard')}")


def print_runs(runs: Sequence[Report], workspace: Workspace) -> None:
    console = plain_console()
    if not runs:
        console.print(f"No runs in {workspace.folder}. Start one: {command_line(workspace, 'run')}")
        return
    for federation in dict.fromkeys(map(_federation, runs)):
        table = new_table(
            ["Run", "Status", "Method"], ["Seed", "Stages", "Accuracy", "Balanced", "Largest"]
        )
        for run in (run for run in runs if _federation(run) == federation):
            scores = ("final_accuracy", "final_balanced_accuracy", "majority_accuracy")
            table.add_row(
                *(run["run"], run["status"], run["method"]),
                None if run["seed"] is None else str(run["seed"]),
                f"{run['stages_done']}/{run['stages_planned']}",
                *(percent(run["summary"][key]) for key in scores),
            )
        console.print(f"\n{federation}", style="bold")
        print_whole(console, table)


def _federation(report: Report) -> str:
    name = report["federation"] or "Not begun"
    return f"{name} (synthetic data)" if report["synthetic"] else name


def _print_stages(console: Console, report: Report) -> None:
    """In as many blocks of stages as the terminal's width needs."""
    console.print("\nTest accuracy in % after each stage; in brackets, before the site joined")
    names = max(len("Site's largest"), *(len(name) + 3 for name in report["order"]))
    fitting = max(3, (console.width - names - len(" Cases Balanced")) // len(" (99.9)"))
    numbers = range(len(report["stages"]))
    for first in numbers[::fitting]:
        if first:
            console.print()
        print_whole(console, _stage_table(report, numbers[first : first + fitting]))


def _stage_table(report: Report, block: range) -> Table:
    """Its last column is the balanced accuracy after its last stage."""
    stages = [report["stages"][index] for index in block]
    table = new_table(["Site"], ["Cases", *(str(index + 1) for index in block), "Balanced"])
    for position, name in enumerate(report["order"]):
        scores = [percent(stage["sites"][name]["accuracy"]) for stage in stages]
        cells = [
            Text(f"({score})", style="dim") if index < position else Text(score)
            for index, score in zip(block, scores, strict=True)
        ]
        last = stages[-1]["sites"][name]
        balanced = percent(last["balanced_accuracy"])
        table.add_row(f"{position + 1} {name}", str(last["n"]), *cells, balanced)
    table.add_section()
    last = stages[-1]["pooled"]
    for title, prefix in (
        ("Sites so far", ""),
        ("Largest class", "majority_"),
        ("Site's largest", "site_majority_"),
    ):
        table.add_row(
            title,
            "" if prefix else str(last["n"]),
            *(percent(stage["pooled"][f"{prefix}accuracy"]) for stage in stages),
            percent(last[f"{prefix}balanced_accuracy"]),
            style=None if prefix else "bold",
        )
    return table


def _print_summary(console: Console, summary: Report) -> None:
    table = new_table(["At the end, in %"], ["Accuracy", "Balanced"])
    for title, prefix in (
        ("The model", "final_"),
        ("Always the largest class", "majority_"),
        ("Always each site's largest class", "site_majority_"),
    ):
        table.add_row(
            title,
            percent(summary[f"{prefix}accuracy"]),
            percent(summary[f"{prefix}balanced_accuracy"]),
        )
    console.print()
    print_whole(console, table)
    console.print(f"\nAverage accuracy over the stages: {percent(summary['average_accuracy'])}%")
    if summary["forgetting"] is not None:
        console.print(f"Forgetting: {percent(summary['forgetting'])} points")
    console.print(f"Images matched to their own site: {percent(summary['router_accuracy'])}%")
