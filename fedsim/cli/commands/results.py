"""The commands that show a workspace's runs, or delete one."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from fedsim.cli.options import JsonOption, RunArgument, WorkspaceOption
from fedsim.errors import InputError
from fedsim.hosting.console import confirmed, show


def report(
    run_id: RunArgument = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
    html: Annotated[bool, Option("--html", help="Write one file to print or pass on.")] = False,
    to: Annotated[
        Path | None, Option(metavar="FILE", help="For --html. Default: RUN.html.")
    ] = None,
) -> None:
    """Show the results of a run."""
    from server.reporting.reports import build_report
    from server.store import Workspace
    from server.terminal.tables import print_report

    store = Workspace(workspace)
    if html and as_json:
        raise InputError("--html and --json cannot be combined. Leave one out.")
    if to and not html:
        raise InputError("--to names the file that --html writes. Add --html.")
    if html:
        from dashboard.render.document import write_report

        print(f"Wrote {write_report(store, run_id, to)}")
    else:
        show(build_report(store, run_id), print_report, store, as_json=as_json)


def dashboard(
    workspace: WorkspaceOption = None,
    port: Annotated[int, Option(min=1, max=65535, metavar="N", help="The port.")] = 8501,
    address: Annotated[
        str, Option(metavar="ADDR", help="Where to listen. There is no login, so keep it private.")
    ] = "127.0.0.1",
    names: Annotated[
        list[str] | None,
        Option("--name", metavar="HOST", help="A name that it may be opened under. Repeatable."),
    ] = None,
) -> None:
    """Show the results in your browser, while a run goes on or after it."""
    from dashboard.serve import serve
    from server.store import Workspace

    serve(Workspace(workspace), port, address, names or [])


def runs(context: Context, workspace: WorkspaceOption = None, as_json: JsonOption = False) -> None:
    context.obj = workspace
    if context.invoked_subcommand:
        return
    from server.reporting.reports import list_runs
    from server.store import Workspace
    from server.terminal.tables import print_runs

    store = Workspace(workspace)
    show(list_runs(store), print_runs, store, as_json=as_json)


def delete(
    context: Context,
    run_id: Annotated[str, Argument(metavar="RUN", help="As 'fedsim runs' lists it.")],
    yes: Annotated[bool, Option("--yes", help="Do not ask first.")] = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Remove a run for good: its model, its scores and all that the sites sent."""
    from fedsim.api.results import after_deleting
    from server.runs import launch
    from server.store import Workspace

    store = Workspace(workspace or context.obj)
    run = launch.delete(store, run_id, lambda question: yes or confirmed(question))
    print(after_deleting(store, run.id, deployed=bool(run.options.get("superlink"))))
