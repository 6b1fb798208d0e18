"""Reports and lists of runs as tables."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedsim.console import new_table, plain_console, print_whole
from fedsim.errors import first_few
from server.lineage import origin
from server.reports import Report
from server.scores import MAIN_SCORE
from server.store.workspace import Workspace
from server.terminal.details import print_details, with_interval
from server.terminal.wording import command_line, percent

_LISTED = {
    "classification": {
        "Accuracy": "final_accuracy",
        "Balanced": "final_balanced_accuracy",
        "Largest": "majority_accuracy",
    },
    "segmentation": {"Dice": "final_dice", "Alarms": "false_alarm_rate"},
}
_WORDS = {"classification": "accuracy", "segmentation": "Dice"}
_SECOND_SCORE = {
    "classification": ("Balanced", "balanced_accuracy"),
    "segmentation": ("Alarms", "false_alarm_rate"),
}
_BASELINES = {
    "classification": {"Largest class": "majority_", "Site's largest": "site_majority_"},
    "segmentation": {},
}


def print_report(report: Report, workspace: Workspace) -> None:
    console = plain_console()
    console.print(f"\n{_federation(report)}", style="bold")
    console.print(f"Run {report['run']}, {report['status']}")
    if settings := report["settings"]:
        console.print("Method {method}, schedule {schedule}, seed {seed}".format_map(settings))
    if report["stages"]:
        _print_stages(console, report)
    if report["summary"][f"final_{MAIN_SCORE[report['task']]}"] is not None:
        _print_summary(console, report)
    _print_unfamiliar(console, report)
    console.print()
    for name, site in report["sites"].items():
        if site["withheld"]:
            console.print(
                f"{name} withheld {', '.join(site['withheld'])} from training: fewer than "
                f"{site['min_class_size']} training cases. Test cases still count."
            )
        if site["left_out"]:
            counts = ", ".join(f"{n} {reason}" for reason, n in site["left_out"].items())
            console.print(f"{name} left out {counts}. 'fedsim check' names them.")
        if not site["splits"]["test"]:
            console.print(f"{name} has no test case, so it has no score.")
    for sentence in origin(report):
        console.print(sentence)
    for gap in report["gaps"]:
        loss = "has no scores from then on" if gap["taught"] else "taught the model nothing"
        console.print(f"{gap['site']} stayed away from stage {gap['stage']} on, and {loss}.")
    for caveat in report["caveats"]:
        console.print(caveat)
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
    for federation, task in dict.fromkeys((_federation(run), run["task"]) for run in runs):
        scores = _LISTED[task]
        table = new_table(["Run", "Status", "Method"], ["Seed", "Stages", *scores])
        for run in (run for run in runs if (_federation(run), run["task"]) == (federation, task)):
            table.add_row(
                *(run["run"], run["status"], run["method"]),
                None if run["seed"] is None else str(run["seed"]),
                f"{run['stages_done']}/{run['stages_planned']}",
                *(percent(run["summary"][key]) for key in scores.values()),
            )
        console.print(f"\n{federation}", style="bold")
        print_whole(console, table)


def _federation(report: Report) -> str:
    name = report["federation"] or "Not begun"
    return f"{name} (synthetic data)" if report["synthetic"] else name


def _print_stages(console: Console, report: Report) -> None:
    """In as many blocks of stages as the terminal's width needs."""
    when = "after each stage; in brackets, before the site joined"
    if report["settings"]["schedule"] == "joint":
        when = "after all sites have trained together"
    console.print(f"\nTest {_WORDS[report['task']]} in % {when}")
    names = max(len("Site's largest"), *(len(name) + 3 for name in report["order"]))
    fitting = max(3, (console.width - names - len(" Cases Balanced")) // len(" (99.9)"))
    numbers = range(len(report["stages"]))
    for first in numbers[::fitting]:
        if first:
            console.print()
        print_whole(console, _stage_table(report, numbers[first : first + fitting]))


def _stage_table(report: Report, block: range) -> Table:
    """Its last column is a second score, after its last stage."""
    task, stages = report["task"], [report["stages"][index] for index in block]
    main, (heading, second) = MAIN_SCORE[task], _SECOND_SCORE[task]
    table = new_table(["Site"], ["Cases", *(str(index + 1) for index in block), heading])
    for position, name in enumerate(report["order"]):
        scores = [percent(stage["sites"][name][main]) for stage in stages]
        cells = [
            Text(f"({score})", style="dim") if stage["site"] and index < position else Text(score)
            for index, stage, score in zip(block, stages, scores, strict=True)
        ]
        cases, last = report["sites"][name]["splits"]["test"], stages[-1]["sites"][name]
        table.add_row(f"{position + 1} {name}", str(cases), *cells, percent(last[second]))
    table.add_section()
    last = stages[-1]["pooled"]
    for title, prefix in ({"Sites so far": ""} | _BASELINES[task]).items():
        table.add_row(
            title,
            "" if prefix else str(last["n"]),
            *(percent(stage["pooled"][f"{prefix}{main}"]) for stage in stages),
            percent(last[f"{prefix}{second}"]),
            style=None if prefix else "bold",
        )
    return table


def _print_summary(console: Console, report: Report) -> None:
    task, summary = report["task"], report["summary"]
    console.print()
    if task == "segmentation":
        print_whole(console, _structure_table(report["stages"][-1]["pooled"]["structures"]))
        console.print("Alarms: how often a structure was drawn in a case that lacks it.")
    else:
        print_whole(console, _baseline_table(summary))
    print_details(console, report)
    console.print("In brackets, 95% intervals over patients.")
    console.print()
    lines = {
        f"average_{MAIN_SCORE[task]}": f"Average {_WORDS[task]} over the stages: {{}}%",
        "before_joining": f"At sites just before they joined: {{}}% {_WORDS[task]}",
        "forgetting": "Forgetting: {} points",
        "router_accuracy": "Images matched to their own site: {}%",
        "group_router_accuracy": "Images matched to their own group: {}%",
    }
    for key, line in lines.items():
        if summary[key] is not None:
            console.print(line.format(percent(summary[key])))
    if len(report["order"]) > 1:
        worst = summary["worst_site"]
        console.print(f"Worst site: {worst['site']}, {percent(worst['score'])}% {_WORDS[task]}")
    since = {name: s["changes"]["since_joining"] for name, s in report["details"]["sites"].items()}
    if worse := [n for n, c in since.items() if c and c[MAIN_SCORE[task]]["verdict"] == "worse"]:
        console.print(f"Worse than when they joined, by more than noise: {first_few(worse)}")
    if summary["clip_cosine"] is not None:
        console.print(f"Cosine with CLIP's embedding of test images: {summary['clip_cosine']:.3f}")


def _print_unfamiliar(console: Console, report: Report) -> None:
    """Each site as the last model saw it that had not learnt from it."""
    stages = report["stages"] if report["settings"].get("schedule") != "joint" else []
    shares = [
        f"{name} {share:.0%}"
        for place, name in enumerate(report["order"])
        if (before := stages[:place]) and (share := before[-1]["sites"][name]["unfamiliar"])
    ]
    if shares:
        text = f"Images that looked unfamiliar before joining: {first_few(shares, 10)}"
        console.print(text, soft_wrap=False)


def _baseline_table(summary: Report) -> Table:
    table = new_table(["At the end, in %"], ["Accuracy", "Balanced"])
    for title, prefix in (
        ("The model", "final_"),
        ("Always the largest class", "majority_"),
        ("Always each site's largest class", "site_majority_"),
    ):
        keys = (f"{prefix}accuracy", f"{prefix}balanced_accuracy")
        table.add_row(title, *(with_interval(summary, key) for key in keys))
    return table


def _structure_table(structures: Report) -> Table:
    table = new_table(["At the end, in %"], ["Cases with it", "Dice", "Cases without", "Alarms"])
    for name, scores in structures.items():
        table.add_row(
            name,
            *(str(scores["present"]), with_interval(scores, "dice")),
            *(str(scores["absent"]), percent(scores["false_alarm_rate"])),
        )
    return table
