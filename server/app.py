"""The Flower ServerApp. Its run config is described in pyproject.toml."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp

from fedsim.errors import InputError
from fedsim.methods.resolving import resolve_settings
from server.coordination.coordinator import coordinate
from server.deploy.attempt import Attempt
from server.deploy.runtime import OnGrid
from server.planning.options import Options
from server.progress import Listener
from server.reporting.reports import build_report
from server.runs import launch
from server.store.journal import Journal
from server.store.workspace import Workspace
from server.terminal.progress import ProgressDisplay
from server.terminal.tables import print_report
from server.transport.messenger import Messenger


def create_app(listener: Listener) -> ServerApp:
    """For the embedded runtime, whose run config names a `workspace` and the `run` in it."""
    server = ServerApp()

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        workspace = Workspace(Path(str(context.run_config["workspace"])))
        _drive(grid, workspace, str(context.run_config["run"]), listener)

    return server


app = ServerApp()


@app.main()
def _main(grid: Grid, context: Context) -> None:
    config = context.run_config
    workspace = Workspace(_path(config, "workspace"))
    if not config.get("attempt"):
        _run_alone(grid, workspace, config)
        return
    run_id = str(config["resume"])
    attempt = Attempt(workspace.run_folder(run_id), str(config["attempt"]))
    with attempt.drive() as listener:
        if run_id not in workspace.run_ids():
            raise InputError(
                "The SuperLink uses another database than this command. "
                "Give both the same FEDSIM_DATABASE_URL."
            )
        _drive(grid, workspace, run_id, listener, attempt.check_wanted)


def _drive(
    grid: Grid,
    workspace: Workspace,
    run_id: str,
    listener: Listener,
    check: Callable[[], None] = lambda: None,
) -> None:
    journal = Journal(workspace, run_id)
    deadline = resolve_settings(journal.load().settings).absence.deadline
    coordinate(journal, Messenger(grid, deadline, listener.note, check), listener)


def _run_alone(grid: Grid, workspace: Workspace, config: UserConfig) -> None:
    """Submitted by `flwr run`, so no `fedsim run` keeps the record or shows the progress."""
    options = Options.gather(
        data=_path(config, "data"),
        demo=None,
        preset=None,
        config=_path(config, "config"),
        settings={},
        flags={},
        cache=None,
        superlink=os.environ.get("FEDSIM_DEPLOYMENT"),
    )
    runtime = partial(OnGrid.open, partial(_drive, grid))
    with ProgressDisplay() as listener:
        if run_id := str(config.get("resume") or ""):
            launch.resume(workspace, run_id, options, "auto", listener, runtime)
        else:
            run_id = launch.start(workspace, options, "auto", listener, runtime)
    print_report(build_report(workspace, run_id), workspace)


def _path(config: UserConfig, key: str) -> Path | None:
    return Path(str(config[key])) if config.get(key) else None
