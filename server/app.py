"""The Flower ServerApp. Its run config names a `workspace`, and the `run` in it to drive."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from server.coordinator import coordinate
from server.messenger import Messenger
from server.progress import Listener
from server.store.journal import Journal
from server.store.workspace import Workspace


def create_app(listener: Listener) -> ServerApp:
    server = ServerApp()

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        workspace = Workspace(Path(str(context.run_config["workspace"])))
        coordinate(Journal(workspace, str(context.run_config["run"])), Messenger(grid), listener)

    return server


app = create_app(Listener())
