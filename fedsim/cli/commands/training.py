"""The commands that start a run: a new one, or the repeat of an old one."""

from functools import partial
from typing import Annotated

from typer import Argument, Option

from fedsim.cli.options import (
    CacheOption,
    ConfigOption,
    DataOption,
    DemoOption,
    DevicesOption,
    JsonOption,
    PresetOption,
    SetOption,
    TaskOption,
    WorkspaceOption,
    gather,
    launch,
)
from fedsim.cli.program import Commands
from fedsim.errors import InputError
from fedsim.hosting.console import note


def run(
    run_id: Annotated[
        str | None, Argument(metavar="[RUN]", help="With --resume: which run. Default: the latest.")
    ] = None,
    data: DataOption = None,
    demo: DemoOption = None,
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
    task: TaskOption = None,
    preset: PresetOption = None,
    seed: Annotated[int | None, Option(metavar="N", help="Default: 0.")] = None,
    assignments: SetOption = None,
    config: ConfigOption = None,
    device: DevicesOption = "auto",
    workspace: WorkspaceOption = None,
    cache: CacheOption = None,
    superlink: Annotated[
        str | None,
        Option(metavar="ADDR", help="Run on a SuperLink: a deployment's folder, or HOST:PORT."),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Finish a run that was stopped.")] = False,
    track: Annotated[
        str | None, Option(metavar="NAME", help="Also log the run to tensorboard or mlflow.")
    ] = None,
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
        launch(lambda launcher: launcher.resume(run_id, options), workspace, device, as_json, track)
    else:
        launch(lambda launcher: launcher.start(options), workspace, device, as_json, track)


def repeat(
    source: Annotated[
        str | None,
        Argument(metavar="[RUN|FILE]", help="A run (default: the latest), or its JSON report."),
    ] = None,
    data: DataOption = None,
    demo: DemoOption = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=PATH", help="Where a file has moved, as backbone.name=DIR."),
    ] = None,
    device: DevicesOption = "auto",
    workspace: WorkspaceOption = None,
    cache: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Do a run again from its record, and say whether the results are the same."""
    from server.runs import repeat as repeating
    from server.store import Workspace

    now = gather(assignments, data=data, demo=demo, cache=cache)
    record, options = repeating.read_record(Workspace(workspace), source, now)
    report = launch(partial(repeating.repeat, record, options), workspace, device, as_json)
    note(repeating.verdict(record, report))


COMMANDS: Commands = {"run": run, "repeat": repeat}
