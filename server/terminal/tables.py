"""A run's report, and a workspace's list of runs, as tables."""

import json
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.metrics.intervals import FEWEST_PATIENTS
from fedsim.privacy.guarantee import in_short
from fedsim.protocol import UNLISTED
from fedsim.tasks import METRICS, TASKS, Task
from server.errors import can_resume
from server.planning.lineage import origin
from server.reporting.hospitals import FORGETTING
from server.reporting.reports import Report, first_turn
from server.reporting.wording import (
    answered,
    by_image,
    command_line,
    count_text,
    counted_title,
    federation_title,
    fold_name,
    has_noise,
    headline_of,
    is_estimated,
    is_guarded,
    known_scores,
    percent,
    with_interval,
)
from server.store import Workspace
from server.terminal.details import print_changes, print_details
from server.terminal.headline import AGAINST, ONE_ANSWER, print_headline


def print_runs(runs: Sequence[Report], workspace: Workspace) -> None:
    console = plain_console()
    if not runs:
        console.print(f"No runs in {workspace.folder}. Start one: {command_line(workspace, 'run')}")
    groups: dict[tuple[str, str], dict[str, list[Report]]] = {}
    for run in runs:
        own = groups.setdefault((federation_title(run), run["task"]), {})
        own.setdefault(_privacy(run), []).append(run)
    for (federation, _), own in groups.items():
        console.print(f"\n{federation}", style="bold", end="")
        for privacy, group in own.items():
            console.print(f"\n{privacy}".rstrip(), soft_wrap=False)
            print_whole(console, _run_table(group))


def _run_table(group: Sequence[Report]) -> Table:
    scores, remarks = _listed(group[0]), [_remarks(run) for run in group]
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
    return table


def _privacy(run: Report) -> str:
    if not run["privacy"]["statement"]:
        return ""
    scores = (
        " Scores are estimates." if is_estimated(run) else " Scores are exact." * has_noise(run)
    )
    return f"{in_short(run['privacy']).capitalize()}.{scores}"


def _listed(run: Report) -> dict[str, str]:
    """The summary's keys by their titles: the chief scores, with the headline's baseline."""
    task = TASKS[run["task"]]
    shown = known_scores(run, task.shown)
    first, *others = ((METRICS[key].short, task.summary_key(key)) for key in shown)
    baseline = METRICS[task.headline].baseline
    return dict([first, *[(ONE_ANSWER, baseline)] * bool(baseline), *others])


def _remarks(run: Report) -> str:
    remarks = [fold_name(run)] if run["fold"] else []
    for key, value in run["differs"].items():
        if value is not None:
            shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            remarks.append(shown if key == "change" else f"{key}={shown}")
    return ", ".join(remarks + ["split by image"] * run["split_by_image"])


def print_report(report: Report, workspace: Workspace, console: Console | None = None) -> None:
    console = console or plain_console()
    console.print(f"\n{federation_title(report)}", style="bold")
    fold = f", {fold_name(report)}" if report["fold"] else ""
    console.print(f"Run {report['run']}, {report['status']}{fold}")
    if settings := report["settings"]:
        console.print("Method {method}, schedule {schedule}, seed {seed}".format_map(settings))
    privacy = report["privacy"]
    for sentence in filter(None, (privacy["statement"], report["stages"] and privacy["counts"])):
        console.print(sentence, soft_wrap=False)
    finished = report["summary"][f"final_{TASKS[report['task']].main}"] is not None
    said = print_headline(console, report) if finished else []
    if report["stages"]:
        _print_stages(console, report)
    if finished:
        _print_summary(console, report)
    elif report["details"]:
        if report["status"] == "finished" and report["stages"][-1]["pooled"]["n"]:
            print_details(console, report)  # Too few for the main score, but they were counted.
        print_changes(console, report)
    _print_unfamiliar(console, report)
    console.print()
    for sentence in (*_on_sites(report), *origin(report)):
        console.print(sentence)
    for gap in report["gaps"]:
        loss = "has no scores from then on" if gap["taught"] else "taught the model nothing"
        console.print(f"{gap['site']} stayed away from stage {gap['stage']} on, and {loss}.")
    for sentence in filter(None, (*report["caveats"], report["error"])):
        if sentence not in said:
            console.print(sentence)
    if report["status"] in ("failed", "interrupted") and can_resume(report["error"]):
        console.print(f"Resume it: {command_line(workspace, 'run', '--resume', report['run'])}")
    console.print(f"See the curves: {command_line(workspace, 'dashboard')}")


def _on_sites(report: Report) -> Iterator[str]:
    tested = report["details"]["sites"] if report["details"] else {}
    sides = " with it, or without it" * TASKS[report["task"]].has_findings
    for name, site in report["sites"].items():
        if site["withheld"]:
            yield (
                f"{name} withheld {', '.join(site['withheld'])} from training: fewer than "
                f"{site['min_class_size']} training patients{sides}. Any test cases are still "
                "scored."
            )
        left_out = {why: n for why, n in site["left_out"].items() if why != "copies"}
        if removed := left_out.pop("removed", 0):
            yield f"{name} no longer lists {removed} of its cases, which are left out."
        if unlisted := left_out.pop(UNLISTED, 0):
            yield (
                f"{name} left out about {unlisted} {'patients' if has_noise(report) else 'cases'} "
                "of classes that privacy.classes lacks."
            )
        if left_out:
            counts = ", ".join(f"{n} {reason}" for reason, n in left_out.items())
            yield f"{name} left out {counts}. 'fedsim check' names them."
        if is_estimated(report):
            yield from _too_few_to_estimate(report, name)
        elif not site["splits"]["test"]:
            yield f"{name} has no test case, so it has no score."
        elif (confusion := tested.get(name, {}).get("confusion")) and (
            lacking := first_few(label for label in site["classes"] if label not in confusion)
        ):
            yield f"{name} has no test case of {lacking}, so finding that is untested there."


def _too_few_to_estimate(report: Report, name: str) -> Iterator[str]:
    if not (report["stages"] and (scores := report["stages"][-1]["sites"][name])["estimated"]):
        return
    classes = report["sites"][name]["classes"]
    if not scores["n"]:
        yield f"{name} has too few test patients for an estimate."
    elif lacking := first_few(c for c in classes if c not in scores.get("missed", classes)):
        yield f"{name} has too few test patients with {lacking} for an estimate."


def _print_stages(console: Console, report: Report) -> None:
    """In as many blocks of stages as the terminal's width needs."""
    when = "after each stage; in brackets, before joining"
    if report["settings"]["schedule"] == "joint":
        when = "after all sites have trained together"
    main = METRICS[headline_of(report)]
    console.print(f"\nTest {main.in_sentence} in %{by_image(report)} {when}")
    names = max(len("Sites so far"), *(len(name) + 3 for name in report["order"]))
    fitting = max(
        3, (console.width - names - len(f" {counted_title(report)} Accuracy")) // len(" (99.9)")
    )
    numbers = [index for index, stage in enumerate(report["stages"]) if stage["scored"]]
    for first in range(0, len(numbers), fitting):
        if first:
            console.print()
        print_whole(console, _stage_table(report, numbers[first : first + fitting]))
    if "turns" in report:
        turns = (_turn(report, *each) for each in enumerate(report["stages"], start=1))
        unit = "patients" if has_noise(report) else "cases"
        console.print(f"Turns, with their training {unit}: {', '.join(turns)}.", soft_wrap=False)


def _turn(report: Report, number: int, stage: Report) -> str:
    about = filter(None, [stage["period"], count_text(report, stage["cases"])])
    return f"{number} {stage['site']} ({', '.join(about)})"


def _stage_table(report: Report, block: list[int]) -> Table:
    """Its last column is a second score, after its last stage."""
    task, stages = TASKS[report["task"]], [report["stages"][index] for index in block]
    main = headline_of(report)
    second = next(key for key in (*task.pooled, *task.shown) if key != main)
    numbers = (str(index + 1) for index in block)
    table = new_table(["Site"], [counted_title(report), *numbers, METRICS[second].short])
    for place, name in enumerate(report["order"], start=1):
        turn = first_turn(report, name)
        scores = [percent(stage["sites"][name][main]) for stage in stages]
        cells = [
            Text(f"({score})", style="dim") if index + 1 < turn else Text(score)
            for index, score in zip(block, scores, strict=True)
        ]
        cases, last = report["sites"][name]["splits"]["test"], stages[-1]["sites"][name]
        if is_guarded(report):  # The site's description has no exact count.
            cases = last["n"]
        number = turn if stages[0]["site"] else place
        table.add_row(f"{number} {name}", count_text(report, cases), *cells, percent(last[second]))
    table.add_section()
    last = stages[-1]["pooled"]
    together = [*(stage["pooled"][main] for stage in stages), last[second]]
    tested = count_text(report, last["n"])
    table.add_row("Sites so far", tested, *map(percent, together), style="bold")
    if floor := METRICS[main].baseline:
        floors = [*(stage["pooled"][floor] for stage in stages), last.get(METRICS[second].baseline)]
        table.add_row(ONE_ANSWER, "", *map(percent, floors))
    return table


def _print_summary(console: Console, report: Report) -> None:
    last = report["stages"][-1]["pooled"]
    if (task := TASKS[report["task"]]).baselines:
        _print_baselines(console, report, task)
    print_details(console, report)
    print_changes(console, report)
    console.print(
        last["undefined"].get("intervals")
        or f"In brackets, 95% intervals. Each needs {FEWEST_PATIENTS} test {last['unit']}."
    )
    console.print()
    for line in _over_the_run(report):
        console.print(line)


def _over_the_run(report: Report) -> Iterator[str]:
    summary, main = report["summary"], TASKS[report["task"]].main
    word, many = METRICS[main].in_sentence, f"{answered(report).title()}s"
    scored = sum(stage["pooled"][main] is not None for stage in report["stages"])
    lines = {
        f"average_{main}": f"Average {word} over {scored} stages: {{}}%" if scored > 1 else "",
        "before_joining": f"At sites just before they joined: {{}}% {word}",
        "forgetting": f"Forgetting: {{}} points of {word}, where gains at sites offset losses",
        "router_accuracy": f"{many} matched to their own site: {{}}%",
        "group_router_accuracy": f"{many} matched to their own group: {{}}%",
    }
    if summary.get(FORGETTING) is not None:
        del lines["forgetting"]
    for key, line in lines.items() if report["order"][1:] else ():
        if line and summary[key] is not None:
            yield line.format(percent(summary[key]))
    if headline_of(report) == main:
        yield from _lowest(report["stages"][-1]["sites"], main)
    if summary["clip_cosine"] is not None:
        yield f"Cosine with CLIP's embedding of test {many.lower()}: {summary['clip_cosine']:.3f}"


def _lowest(sites: Report, main: str) -> Iterator[str]:
    ends = {n: s for n, s in sites.items() if s[main] is not None and s["units"] >= FEWEST_PATIENTS}
    lowest = min((each[main] for each in ends.values()), default=None)
    sizes = ("{n} test cases", "about {n} test {unit}")
    worst = [
        f"{name} ({sizes[s['estimated']].format_map(s)})"
        for name, s in ends.items()
        if s[main] == lowest
    ]
    if len(worst) < len(ends):
        among = " that can be judged" if len(ends) < len(sites) else ""
        yield f"Lowest {METRICS[main].in_sentence}{among}: {first_few(worst)}, {percent(lowest)}%"


def _print_unfamiliar(console: Console, report: Report) -> None:
    """Each site as the last model saw it that had not learnt from it."""
    stages = report["stages"]
    shares = [
        f"{name} {share:.0%}"
        for name in report["order"]
        if (before := stages and stages[: first_turn(report, name) - 1])
        and (share := before[-1]["sites"][name]["unfamiliar"])
    ]
    if shares:
        many = f"{answered(report).title()}s"
        text = f"{many} that looked unfamiliar before joining: {first_few(shares, 10)}"
        console.print(text, soft_wrap=False)


def _print_baselines(console: Console, report: Report, task: Task) -> None:
    console.print(f"\nAll test cases pooled at the end, in %{by_image(report)}")
    titles = {"final_": "The model"} | dict(task.baselines)
    rows = (
        [title, *(with_interval(report["summary"], prefix + key) for key in task.pooled)]
        for prefix, title in titles.items()
    )
    print_whole(console, new_table(["Answers"], [METRICS[key].short for key in task.pooled], rows))
    for key in task.pooled:
        if verdict := report["stages"][-1]["pooled"]["against_baseline"][key]["verdict"]:
            score = METRICS[key].in_sentence
            console.print(f"In {score}, the model is {AGAINST[verdict]} each site's largest class.")
