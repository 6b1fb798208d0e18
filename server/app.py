"""What a SuperLink starts: find the run, and hand it to the coordinator's ServerApp.

Its run config is described in pyproject.toml.
"""

import os
from functools import partial
from pathlib import Path

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp

from fedsim.errors import InputError
from fedsim.methods.resolving import read_settings
from server.coordination.coordinator import server_app
from server.deploy.attempt import Attempt
from server.deploy.runtime import OnGrid
from server.planning.options import Options
from server.reporting.reports import build_report
from server.runs.launch import Launcher
from server.store import Workspace
from server.terminal.progress import ProgressDisplay
from server.terminal.tables import print_report

app = ServerApp()


@app.main()
def _main(grid: Grid, context: Context) -> None:
    config = context.run_config
    workspace, run_id = Workspace(_path(config, "workspace")), str(config.get("resume") or "")
    if not config.get("attempt"):
        _run_alone(grid, context, workspace, run_id)
        return
    attempt = Attempt(workspace.run_folder(run_id), str(config["attempt"]))
    with attempt.drive() as listener:
        if run_id not in workspace.run_ids():
            raise InputError(
                "The SuperLink uses another database than this command. "
                "Give both the same FEDSIM_DATABASE_URL."
            )
        settings = read_settings(workspace.load(run_id).settings)
        server_app(workspace, run_id, settings, listener, attempt.check_wanted)(grid, context)


def _run_alone(grid: Grid, context: Context, workspace: Workspace, run_id: str) -> None:
    """Submitted by `flwr run`, so no `fedsim run` keeps the record or shows the progress."""
    options = Options.gather(
        data=_path(context.run_config, "data"),
        config=_path(context.run_config, "config"),
        superlink=os.environ.get("FEDSIM_DEPLOYMENT"),
    )
    runtime = partial(OnGrid.open, lambda *run: server_app(*run)(grid, context))
    with ProgressDisplay(workspace) as listener:
        launcher = Launcher(workspace, "auto", listener, runtime)
        run_id = launcher.resume(run_id, options) if run_id else launcher.start(options)
    print_report(build_report(workspace, run_id), workspace)


def _path(config: UserConfig, key: str) -> Path | None:
    return Path(str(config[key])) if config.get(key) else None
