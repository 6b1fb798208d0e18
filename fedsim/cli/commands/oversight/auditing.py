"""The command that holds what the server stored against the sites' own cases."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fedsim.cli.options import DeviceOption, JsonOption, RunArgument, WorkspaceOption
from fedsim.hosting.console import show, status_line

_DATA = "The run's federation or some of its sites, one site's folder, or a hospital's kit."


def audit(
    data: Annotated[Path, Option(metavar="DIR", help=_DATA)],
    run_id: RunArgument = None,
    workspace: WorkspaceOption = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="The sites' cache. Default: the run's own.")
    ] = None,
    backbone: Annotated[
        Path | None,
        Option(metavar="DIR", help="The backbone's weights, if not where the run had them."),
    ] = None,
    clip: Annotated[
        Path | None,
        Option(metavar="PATH", help="CLIP's folder or checkpoint, if not where the run had it."),
    ] = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Test whether what the server stored shows who was trained on. Nothing is sent or spent."""
    from fedsim.api.auditing import audited
    from sites.inference.audit.report import print_audit

    with status_line() as working:
        result = audited(data, run_id, workspace, cache, backbone, clip, device, working)
    show(result, print_audit, as_json=as_json)
