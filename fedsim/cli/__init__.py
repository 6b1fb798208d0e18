"""The `fedsim` command. Each sub-command imports what it needs only when it is called."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, echo

import fedsim
from fedsim.cli.cache import cache
from fedsim.cli.check import check
from fedsim.cli.compare import compare
from fedsim.cli.deploy import app as deploy
from fedsim.cli.exits import new_app, run_to_exit
from fedsim.cli.importing import import_dataset
from fedsim.cli.inference import evaluate, predict, zero_shot
from fedsim.cli.models import export, join, withdraw
from fedsim.cli.options import JsonOption, WorkspaceOption
from fedsim.cli.repeat import repeat
from fedsim.cli.runs import app as runs
from fedsim.cli.site import app as site
from fedsim.cli.split import split
from fedsim.errors import InputError
from server.run import run

app = new_app("Hospitals teach one imaging model in turn, without sharing or keeping images.")
app.command()(run)
app.command()(compare)
app.command()(repeat)
app.command()(check)
app.command()(split)
app.command()(cache)
app.command("import")(import_dataset)
app.command()(export)
app.command()(predict)
app.command()(zero_shot)
app.command()(evaluate)
app.command()(join)
app.command()(withdraw)
app.add_typer(runs, name="runs")
app.add_typer(deploy, name="deploy")
app.add_typer(site, name="site")


@app.callback(invoke_without_command=True)
def _root(
    context: Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    if version or context.invoked_subcommand is None:
        echo(f"fedsim {fedsim.__version__}" if version else context.get_help())
        raise Exit


@app.command()
def report(
    run_id: Annotated[str | None, Argument(metavar="[RUN]", help="Default: the latest.")] = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
    html: Annotated[bool, Option("--html", help="Write one file to print or pass on.")] = False,
    to: Annotated[
        Path | None, Option(metavar="FILE", help="For --html. Default: RUN.html.")
    ] = None,
) -> None:
    """Show the results of a run."""
    from fedsim.hosting.console import print_json
    from server.reporting.reports import build_report
    from server.store.workspace import Workspace
    from server.terminal.tables import print_report

    store = Workspace(workspace)
    if html and as_json:
        raise InputError("--html and --json cannot be combined. Leave one out.")
    if to and not html:
        raise InputError("--to names the file that --html writes. Add --html.")
    if html:
        from dashboard.render.document import write_report

        echo(f"Wrote {write_report(store, run_id, to)}")
    elif as_json:
        print_json(build_report(store, run_id))
    else:
        print_report(build_report(store, run_id), store)


@app.command()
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
    from server.store.workspace import Workspace

    serve(Workspace(workspace), port, address, names or [])


def main() -> None:
    run_to_exit(app)
