"""Options that several commands share, and what they say together."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from server.planning.options import Options


def set_option(meaning: str) -> Any:
    """`--set`, for which each command has its own words."""
    return Option("--set", metavar="KEY=VALUE", help=f"{meaning} Repeatable.")


FEDERATION = "A federation: one sub-folder for each site."
DEVICE = Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")

FederationArgument = Annotated[Path, Argument(metavar="DIR", help=FEDERATION)]
RunArgument = Annotated[str | None, Argument(metavar="[RUN]", help="Default: the latest.")]
WorkspaceOption = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where runs are kept. Default: FEDSIM_WORKSPACE, or ./fedsim-runs."),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
DeviceOption = Annotated[str, DEVICE]
DevicesOption = Annotated[
    str, Option(metavar="NAME", help="auto, cpu, cuda, mps, or cards such as cuda:0,cuda:1.")
]


def settings_in(assignments: list[str] | None) -> dict[str, Any]:
    from fedsim.settings.files import parse_assignment

    return dict(map(parse_assignment, assignments or []))


def gather(assignments: list[str] | None = None, **given: Any) -> "Options":
    """`given` are the command's other options, as `Options.gather` takes them."""
    from server.planning.options import Options

    return Options.gather(settings_in(assignments), **given)
