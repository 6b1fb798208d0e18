"""The commands that take a finished run further, each as a new run."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedsim.cli.options import (
    DevicesOption,
    JsonOption,
    MovedCacheOption,
    MovedDataOption,
    MovedSuperlinkOption,
    RunArgument,
    WorkspaceOption,
    gather,
    launch,
    set_option,
)
from fedsim.cli.program import Commands

_Changeable = Annotated[
    list[str] | None,
    set_option("positive, negative, skip_bad_files, image.modality or privacy.classes."),
]


def update(
    run_id: RunArgument = None,
    data: Annotated[
        Path | None,
        Option(metavar="DIR", help="The federation as it is today. Default: the run's."),
    ] = None,
    site: Annotated[str | None, Option(metavar="NAME", help="Only this one. Default: all.")] = None,
    margin: Annotated[
        float,
        Option(metavar="POINTS", min=0, max=100, help="What a site may lose on validation cases."),
    ] = 5,
    assignments: _Changeable = None,
    device: DevicesOption = "auto",
    workspace: WorkspaceOption = None,
    cache: MovedCacheOption = None,
    superlink: MovedSuperlinkOption = None,
    as_json: JsonOption = False,
) -> None:
    """Teach a finished run what is new or corrected at its sites, as a new run."""
    from server.runs import descent

    places = gather(assignments, data=data, cache=cache, superlink=superlink)
    launch(partial(descent.update, run_id, site, margin / 100, places), workspace, device, as_json)


def score(
    run_id: RunArgument = None,
    assignments: Annotated[
        list[str] | None, set_option("positive, negative, target_sensitivity or subgroups.")
    ] = None,
    data: MovedDataOption = None,
    device: DevicesOption = "auto",
    workspace: WorkspaceOption = None,
    cache: MovedCacheOption = None,
    superlink: MovedSuperlinkOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a finished run by another threshold or other subgroups, as a new run. None trains."""
    from server.runs import descent

    places = gather(assignments, data=data, cache=cache, superlink=superlink)
    launch(partial(descent.score, run_id, places), workspace, device, as_json)


def join(
    site: Annotated[str, Argument(metavar="SITE", help="The newcomer's name, or its folder.")],
    run_id: RunArgument = None,
    assignments: _Changeable = None,
    data: MovedDataOption = None,
    device: DevicesOption = "auto",
    workspace: WorkspaceOption = None,
    cache: MovedCacheOption = None,
    superlink: MovedSuperlinkOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add a site to a finished run, as a new run. Only the newcomer trains."""
    from server.runs import membership

    places = gather(assignments, data=data, cache=cache, superlink=superlink)
    launch(partial(membership.join, run_id, site, places), workspace, device, as_json)


def withdraw(
    site: Annotated[str, Argument(metavar="SITE", help="The name of the site that leaves.")],
    run_id: RunArgument = None,
    retrain: Annotated[
        bool, Option(help="Repeat the later stages, so that nothing inherited from it remains.")
    ] = True,
    data: MovedDataOption = None,
    device: DevicesOption = "auto",
    workspace: WorkspaceOption = None,
    cache: MovedCacheOption = None,
    superlink: MovedSuperlinkOption = None,
    as_json: JsonOption = False,
) -> None:
    """Take a site out of a finished run, as a new run."""
    from fedsim.api.training import name_traces
    from server.runs import membership
    from server.store import Workspace

    store, places = Workspace(workspace), gather(data=data, cache=cache, superlink=superlink)
    leave = partial(membership.withdraw, run_id, site, places, retrain=retrain)
    name_traces(store, site, launch(leave, workspace, device, as_json))


COMMANDS: Commands = {"update": update, "score": score, "join": join, "withdraw": withdraw}
