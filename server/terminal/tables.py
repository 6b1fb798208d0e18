"""Reports and lists of runs as tables."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from fedsim.console import new_table, plain_console, print_whole
from server.reports import Report
from server.store.workspace import Workspace
from server.terminal.wording import command_line, percent


def print_report(report: Report, workspace: Workspace) -> None:
    console = plain_console()
    console.print(f"\n{_federation(report)}", style="bold")
    console.print(
        f"Run {report['run']}, {report['status']}: method {report['method']}, "
        f"schedule {report['settings']['schedule']}, seed {report['seed']}"
    )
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
        if not site["splits"]["test"]:
            console.print(f"{name} has no test case, so it has no score.")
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
    table = new_table(
        ["Run", "Status", "Federation", "Method"],
        ["Seed", "Stages", "Accuracy", "Balanced", "Largest class"],
    )
    for run in runs:
        scores = ("final_accuracy", "final_balanced_accuracy", "majority_accuracy")
        table.add_row(
            *(run["run"], run["status"], _federation(run), run["method"], str(run["seed"])),
            f"{run['stages_done']}/{run['stages_planned']}",
            *(percent(run["summary"][key]) for key in scores),
        )
    print_whole(console, table)


def _federation(report: Report) -> str:
    return f"{report['federation']}{' (synthetic data)' if report['synthetic'] else ''}"


def _print_stages(console: Console, report: Report) -> None:
    stages, order = report["stages"], report["order"]
    console.print("\nTest accuracy in % after each stage; in brackets, before the site joined")
    numbers = [str(number) for number in range(1, len(stages) + 1)]
    table = new_table(["Site"], ["Cases", *numbers, "Balanced"])
    for position, name in enumerate(order):
        cells = [Text(percent(stage["sites"][name]["accuracy"])) for stage in stages]
        for early in range(min(position, len(cells))):
            cells[early] = Text(f"({cells[early]})", style="dim")
        last = stages[-1]["sites"][name]
        table.add_row(
            f"{position + 1} {name}", str(last["n"]), *cells, percent(last["balanced_accuracy"])
        )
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
    print_whole(console, table)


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
