"""The command that erases a patient: first at the site, and then from the model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fedsim.cli.options import (
    DevicesOption,
    JsonOption,
    MovedCacheOption,
    MovedSuperlinkOption,
    RunArgument,
    WorkspaceOption,
    gather,
    launch,
)
from fedsim.hosting.console import print_json


def erase(
    run_id: RunArgument = None,
    data: Annotated[
        Path | None,
        Option(metavar="DIR", help="The federation (default: the run's), or a hospital's kit."),
    ] = None,
    site: Annotated[str | None, Option(metavar="NAME", help="The patient's site.")] = None,
    patient: Annotated[
        str | None,
        Option(metavar="ID", help="Leave it out to carry out what hospitals have erased."),
    ] = None,
    device: DevicesOption = "auto",
    workspace: WorkspaceOption = None,
    cache: MovedCacheOption = None,
    superlink: MovedSuperlinkOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove a patient from a site's cache and, as a new run, from all that was learnt."""
    from fedsim.api.erasing import erased

    places = gather(data=data, cache=cache, superlink=superlink)
    erased(
        run_id,
        site,
        patient,
        places,
        workspace,
        lambda work: launch(work, workspace, device, as_json),
        print_json if as_json else lambda _result: None,
    )
