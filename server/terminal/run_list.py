"""A workspace's runs as tables."""

import json
from collections.abc import Sequence

from fedsim.hosting.console import new_table, plain_console, print_whole
from server.reporting.reports import Report
from server.reporting.wording import command_line, federation_title, fold_name, percent
from server.store.workspace import Workspace

_LISTED = {
    "classification": {
        "Accuracy": "final_accuracy",
        "Balanced": "final_balanced_accuracy",
        "Largest": "majority_accuracy",
    },
    "segmentation": {"Dice": "final_dice", "Alarms": "false_alarm_rate"},
}


def print_runs(runs: Sequence[Report], workspace: Workspace) -> None:
    console = plain_console()
    if not runs:
        console.print(f"No runs in {workspace.folder}. Start one: {command_line(workspace, 'run')}")
    groups: dict[tuple[str, str], list[Report]] = {}
    for run in runs:
        groups.setdefault((federation_title(run), run["task"]), []).append(run)
    for (federation, task), group in groups.items():
        scores, remarks = _LISTED[task], [_remarks(run) for run in group]
        table = new_table(["Run", "Status", "Method"], ["Seed", "Stages", *scores])
        if any(remarks):
            table.add_column("Remarks")
        for run, remark in zip(group, remarks, strict=True):
            table.add_row(
                *(run["run"], run["status"], run["method"]),
                None if run["seed"] is None else str(run["seed"]),
                f"{run['stages_done']}/{run['stages_planned']}",
                *(percent(run["summary"][key]) for key in scores.values()),
                *([remark] if any(remarks) else []),
            )
        console.print(f"\n{federation}", style="bold")
        print_whole(console, table)


def _remarks(run: Report) -> str:
    remarks = [fold_name(run)] if run["fold"] else []
    for key, value in run["differs"].items():
        if value is not None:
            shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            remarks.append(shown if key == "change" else f"{key}={shown}")
    return ", ".join(remarks + ["split by image"] * run["split_by_image"])
