"""The commands that take a finished run further."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from server.terminal.options import WorkspaceOption

RunArgument = Annotated[str | None, Argument(metavar="[RUN]", help="Default: the latest.")]


def export(
    to: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    run_id: RunArgument = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Write a run's model as a folder that can be handed on."""
    from fedsim.export import CARD
    from server.export import write_export
    from server.store.workspace import Workspace
    from server.terminal.wording import fedsim_command

    run_id = write_export(Workspace(workspace), run_id, to)
    size = sum(file.stat().st_size for file in to.iterdir())
    print(f"The model of run {run_id} is in {to} ({size / 1e6:.1f} MB).")
    print(f"Its results and limits are in {to / CARD}.")
    print(f"To use it: {fedsim_command('predict', str(to))} FILE...")
