"""The commands that take a finished run further."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fedsim.cli.options import DeviceOption, JsonOption, WorkspaceOption

if TYPE_CHECKING:
    from server.planning.options import Options

RunArgument = Annotated[str | None, Argument(metavar="[RUN]", help="Default: the latest.")]
_Data = Annotated[Path | None, Option(metavar="DIR", help="The federation, if it has moved.")]
_Cache = Annotated[Path | None, Option(metavar="DIR", help="The sites' cache, if it has moved.")]
_Superlink = Annotated[str | None, Option(metavar="ADDR", help="The SuperLink, if it has moved.")]


def export(
    to: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    run_id: RunArgument = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Write a run's model as a folder that can be handed on."""
    from fedsim.io.export import CARD
    from server.reporting.export import write_export
    from server.reporting.wording import fedsim_command
    from server.store.workspace import Workspace

    run_id = write_export(Workspace(workspace), run_id, to)
    size = sum(file.stat().st_size for file in to.iterdir())
    print(f"The model of run {run_id} is in {to} ({size / 1e6:.1f} MB).")
    print(f"Its results and limits are in {to / CARD}.")
    print(f"To use it: {fedsim_command('predict', str(to))} FILE...")


def join(
    site: Annotated[str, Argument(metavar="SITE", help="The newcomer's name, or its folder.")],
    run_id: RunArgument = None,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="positive, negative, skip_bad_files or image.modality. Repeatable.",
        ),
    ] = None,
    data: _Data = None,
    device: DeviceOption = "auto",
    workspace: WorkspaceOption = None,
    cache: _Cache = None,
    superlink: _Superlink = None,
    as_json: JsonOption = False,
) -> None:
    """Add a site to a finished run, as a new run. Only the newcomer trains."""
    from server.runs import membership
    from server.store.workspace import Workspace
    from server.terminal.running import show_run

    store, places = Workspace(workspace), _places(data, cache, superlink, assignments or [])
    show_run(store, partial(membership.join, store, run_id, site, places, device), as_json=as_json)


def withdraw(
    site: Annotated[str, Argument(metavar="SITE", help="The name of the site that leaves.")],
    run_id: RunArgument = None,
    retrain: Annotated[
        bool, Option(help="Repeat the later stages, so that nothing inherited from it remains.")
    ] = True,
    data: _Data = None,
    device: DeviceOption = "auto",
    workspace: WorkspaceOption = None,
    cache: _Cache = None,
    superlink: _Superlink = None,
    as_json: JsonOption = False,
) -> None:
    """Take a site out of a finished run, as a new run."""
    from server.reporting.wording import command_line
    from server.runs import membership
    from server.store.workspace import Workspace
    from server.terminal.running import show_run

    store, places = Workspace(workspace), _places(data, cache, superlink)
    leave = partial(membership.withdraw, store, run_id, site, places, device, retrain=retrain)
    report = show_run(store, leave, as_json=as_json)
    note = partial(print, file=sys.stderr)
    if heirs := report["change"]["traces"].get(site):
        again = command_line(store, "withdraw", site, report["run"])
        note(f"\nTo train {', '.join(heirs)} again without what came from {site}: {again}")
    if holders := membership.runs_holding(store, site, besides=report["run"]):
        note(f"\nThese other runs still hold what {site} sent or taught. To remove them:")
        for holder in holders:
            note(f"  {command_line(store, 'runs', 'delete', holder)}")


def _places(
    data: Path | None, cache: Path | None, superlink: str | None, assignments: Sequence[str] = ()
) -> "Options":
    from fedsim.settings.files import parse_assignment
    from server.planning.options import Options

    return Options.gather(
        data=data,
        demo=None,
        preset=None,
        config=None,
        settings=dict(map(parse_assignment, assignments)),
        flags={},
        cache=cache,
        superlink=superlink,
    )
