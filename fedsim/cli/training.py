"""The commands that train: one run, many to compare, or a finished one taken further."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedsim.cli.options import (
    FEDERATION,
    DevicesOption,
    JsonOption,
    RunArgument,
    WorkspaceOption,
    gather,
    set_option,
)
from fedsim.errors import InputError, RunError
from fedsim.hosting.console import note, show

if TYPE_CHECKING:
    from server.runs.launch import Launcher

_Data = Annotated[Path | None, Option(metavar="DIR", help=FEDERATION)]
_Demo = Annotated[
    str | None, Option(metavar="NAME", help="Synthetic: lesions (default), lesion-masks, cyst-3d.")
]
_Task = Annotated[
    str | None, Option(metavar="NAME", help="classification (default) or segmentation.")
]
_Preset = Annotated[str | None, Option(metavar="NAME", help="default, quick or paper.")]
_Set = Annotated[list[str] | None, set_option("A setting, such as train.epochs=2.")]
_Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.")]
_Cache = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where sites keep features. Default: FEDSIM_CACHE, or yours."),
]
_MovedData = Annotated[Path | None, Option(metavar="DIR", help="The federation, if it has moved.")]
_MovedCache = Annotated[
    Path | None, Option(metavar="DIR", help="The sites' cache, if it has moved.")
]
_MovedSuperlink = Annotated[
    str | None, Option(metavar="ADDR", help="The SuperLink, if it has moved.")
]


def run(
    run_id: Annotated[
        str | None, Argument(metavar="[RUN]", help="With --resume: which run. Default: the latest.")
    ] = None,
    data: _Data = None,
    demo: _Demo = None,
    schedule: Annotated[
        str | None,
        Option(metavar="NAME", help="chronological (default), listed, reverse, shuffled, joint."),
    ] = None,
    method: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="routed (default), dk-ddil, dcrm-vit, a baseline, or FILE.py:CLASS.",
        ),
    ] = None,
    task: _Task = None,
    preset: _Preset = None,
    seed: Annotated[int | None, Option(metavar="N", help="Default: 0.")] = None,
    assignments: _Set = None,
    config: _Config = None,
    device: DevicesOption = "auto",
    workspace: WorkspaceOption = None,
    cache: _Cache = None,
    superlink: Annotated[
        str | None,
        Option(metavar="ADDR", help="Run on a SuperLink: a deployment's folder, or HOST:PORT."),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Finish a run that was stopped.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Let the sites teach one model in turn."""
    if run_id is not None and not resume:
        raise InputError(
            f"Unexpected argument '{run_id}'. Give a folder with --data, or a run with --resume."
        )
    flags = {"schedule": schedule, "method": method, "task": task, "seed": seed}
    places = {"data": data, "demo": demo, "cache": cache, "superlink": superlink}
    options = gather(assignments, flags=flags, preset=preset, config=config, **places)
    if resume:
        _launch(lambda launcher: launcher.resume(run_id, options), workspace, device, as_json)
    else:
        _launch(lambda launcher: launcher.start(options), workspace, device, as_json)


def compare(
    data: _Data = None,
    demo: _Demo = None,
    study: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="baselines, privacy, components, fusion, contrast, orders or dcrm-vit.",
        ),
    ] = None,
    methods: Annotated[
        str | None, Option(metavar="A,B", help="The others are tested against the first.")
    ] = None,
    seeds: Annotated[
        str | None, Option(metavar="N", help="How many (default: 3), or which, as in 0,1,5-7.")
    ] = None,
    folds: Annotated[
        int | None, Option(metavar="K", min=2, max=100, help="Cross-validate, with one seed.")
    ] = None,
    orders: Annotated[
        str | None, Option(metavar="A,B", help="Schedules, such as chronological,reverse.")
    ] = None,
    varied: Annotated[
        list[str] | None,
        Option("--vary", metavar="KEY=A,B", help="Try each value of a setting. Repeatable."),
    ] = None,
    task: _Task = None,
    preset: _Preset = None,
    assignments: _Set = None,
    config: _Config = None,
    score: Annotated[
        str | None,
        Option(metavar="KEY", help="What to test. Default: balanced accuracy in a site, or Dice."),
    ] = None,
    validation: Annotated[
        bool, Option("--validation", help="For tuning: show no test score.")
    ] = False,
    devices: Annotated[
        str, Option(metavar="A,B", help="One run at a time on each, as in cuda:0,cuda:1.")
    ] = "auto",
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan, and run nothing.")] = False,
    to: Annotated[
        Path | None, Option(metavar="DIR", help="Write CSV, Markdown, LaTeX and figures there.")
    ] = None,
    workspace: WorkspaceOption = None,
    cache: _Cache = None,
    as_json: JsonOption = False,
) -> None:
    """Run methods over seeds, orders and settings, and test their differences.

    Give the same command again to go on where it stopped.
    """
    from server.compare.comparison import Comparison, print_plan
    from server.compare.design import Request
    from server.compare.results.tables import print_comparison
    from server.store import Workspace

    request = Request(study, methods, orders, varied or [], seeds, folds, score, validation)
    places = {"data": data, "demo": demo or (None if data else "lesions"), "cache": cache}
    options = gather(assignments, flags={"task": task}, preset=preset, config=config, **places)
    comparison = Comparison(request, options, Workspace(workspace), devices, to)
    if dry_run:
        show([job.as_json() for job in comparison.jobs], print_plan, as_json=as_json)
        return
    result = comparison.finish()
    show(result, print_comparison, as_json=as_json)
    if comparison.folder:
        comparison.folder.write(result)
        note(f"Tables and figures are in {to}.")
    if result["failed"]:
        raise RunError(
            f"{len(result['failed'])} of the runs failed, and are left out. Their errors are "
            "above. The same command tries them again."
        )


def repeat(
    source: Annotated[
        str | None,
        Argument(metavar="[RUN|FILE]", help="A run (default: the latest), or its JSON report."),
    ] = None,
    data: _Data = None,
    demo: _Demo = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=PATH", help="Where a file has moved, as backbone.name=DIR."),
    ] = None,
    device: DevicesOption = "auto",
    workspace: WorkspaceOption = None,
    cache: _Cache = None,
    as_json: JsonOption = False,
) -> None:
    """Do a run again from its record, and say whether the results are the same."""
    from server.runs import repeat as repeating
    from server.store import Workspace

    now = gather(assignments, data=data, demo=demo, cache=cache)
    record, options = repeating.read_record(Workspace(workspace), source, now)
    report = _launch(partial(repeating.repeat, record, options), workspace, device, as_json)
    note(repeating.verdict(record, report))


def join(
    site: Annotated[str, Argument(metavar="SITE", help="The newcomer's name, or its folder.")],
    run_id: RunArgument = None,
    assignments: Annotated[
        list[str] | None, set_option("positive, negative, skip_bad_files or image.modality.")
    ] = None,
    data: _MovedData = None,
    device: DevicesOption = "auto",
    workspace: WorkspaceOption = None,
    cache: _MovedCache = None,
    superlink: _MovedSuperlink = None,
    as_json: JsonOption = False,
) -> None:
    """Add a site to a finished run, as a new run. Only the newcomer trains."""
    from server.runs import membership

    places = gather(assignments, data=data, cache=cache, superlink=superlink)
    _launch(partial(membership.join, run_id, site, places), workspace, device, as_json)


def withdraw(
    site: Annotated[str, Argument(metavar="SITE", help="The name of the site that leaves.")],
    run_id: RunArgument = None,
    retrain: Annotated[
        bool, Option(help="Repeat the later stages, so that nothing inherited from it remains.")
    ] = True,
    data: _MovedData = None,
    device: DevicesOption = "auto",
    workspace: WorkspaceOption = None,
    cache: _MovedCache = None,
    superlink: _MovedSuperlink = None,
    as_json: JsonOption = False,
) -> None:
    """Take a site out of a finished run, as a new run."""
    from server.reporting.wording import command_line
    from server.runs import membership
    from server.store import Workspace

    store, places = Workspace(workspace), gather(data=data, cache=cache, superlink=superlink)
    leave = partial(membership.withdraw, run_id, site, places, retrain=retrain)
    report = _launch(leave, workspace, device, as_json)
    if heirs := report["change"]["traces"].get(site):
        again = command_line(store, "withdraw", site, report["run"])
        note(f"\nTo train {', '.join(heirs)} again without what came from {site}: {again}")
    if holders := membership.runs_holding(store, site, besides=report["run"]):
        note(f"\nThese other runs still hold what {site} sent or taught. To remove them:")
        for holder in holders:
            note(f"  {command_line(store, 'runs', 'delete', holder)}")


def _launch(
    carry_out: Callable[["Launcher"], str], workspace: Path | None, device: str, as_json: bool
) -> dict[str, Any]:
    from server.runs.launch import Launcher
    from server.store import Workspace
    from server.terminal.progress import show_run

    store = Workspace(workspace)
    return show_run(store, lambda bar: carry_out(Launcher(store, device, bar)), as_json=as_json)
