"""`python -m server.run`, the same as `fedsim run`."""

from functools import partial
from typing import Annotated

from typer import Argument, Option

from fedsim.cli import options as shared
from fedsim.cli.exits import new_app, run_to_exit
from fedsim.errors import InputError


def run(
    run_id: Annotated[
        str | None, Argument(metavar="[RUN]", help="With --resume: which run. Default: the latest.")
    ] = None,
    data: shared.DataOption = None,
    demo: shared.DemoOption = None,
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
    task: shared.TaskOption = None,
    preset: shared.PresetOption = None,
    seed: Annotated[int | None, Option(metavar="N", help="Default: 0.")] = None,
    assignments: shared.SetOption = None,
    config: shared.ConfigOption = None,
    device: shared.DeviceOption = "auto",
    workspace: shared.WorkspaceOption = None,
    cache: shared.CacheOption = None,
    superlink: Annotated[
        str | None,
        Option(metavar="ADDR", help="Run on a SuperLink: a deployment's folder, or HOST:PORT."),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Finish a run that was stopped.")] = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Let the sites teach one model in turn."""
    from fedsim.settings.files import parse_assignment
    from server.planning.options import Options
    from server.runs import launch
    from server.store.workspace import Workspace
    from server.terminal.running import show_run

    if run_id is not None and not resume:
        raise InputError(
            f"Unexpected argument '{run_id}'. Give a folder with --data, or a run with --resume."
        )
    options = Options.gather(
        data=data,
        demo=demo,
        preset=preset,
        config=config,
        flags={"schedule": schedule, "method": method, "task": task, "seed": seed},
        settings=dict(map(parse_assignment, assignments or [])),
        cache=cache,
        superlink=superlink,
    )
    store = Workspace(workspace)
    if resume:
        show_run(store, partial(launch.resume, store, run_id, options, device), as_json=as_json)
    else:
        show_run(store, partial(launch.start, store, options, device), as_json=as_json)


if __name__ == "__main__":
    app = new_app()
    app.command()(run)
    run_to_exit(app)
