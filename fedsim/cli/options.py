"""Options that several commands share, and what they say together."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from server.planning.options import Options


def set_option(meaning: str) -> Any:
    """`--set`, for which each command has its own words."""
    return Option("--set", metavar="KEY=VALUE", help=f"{meaning} Repeatable.")


_FEDERATION = "A federation: one sub-folder for each site."
DEVICE = Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")

FederationArgument = Annotated[Path, Argument(metavar="DIR", help=_FEDERATION)]
RunArgument = Annotated[str | None, Argument(metavar="[RUN]", help="Default: the latest.")]
WorkspaceOption = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where runs are kept. Default: FEDSIM_WORKSPACE, or ./fedsim-runs."),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
DataOption = Annotated[Path | None, Option(metavar="DIR", help=_FEDERATION)]
DemoOption = Annotated[
    str | None,
    Option(metavar="NAME", help="Synthetic: lesions (default), lesion-masks, cyst-3d."),
]
TaskOption = Annotated[
    str | None, Option(metavar="NAME", help="classification (default) or segmentation.")
]
PresetOption = Annotated[str | None, Option(metavar="NAME", help="default or paper.")]
SetOption = Annotated[list[str] | None, set_option("A setting, such as train.epochs=2.")]
ConfigOption = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.")]
CacheOption = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where sites keep features. Default: FEDSIM_CACHE, or yours."),
]
DeviceOption = Annotated[str, DEVICE]


def settings_in(assignments: list[str] | None) -> dict[str, Any]:
    from fedsim.settings.files import parse_assignment

    return dict(map(parse_assignment, assignments or []))


def gather(
    assignments: list[str] | None = None, flags: Mapping[str, Any] | None = None, **given: Any
) -> "Options":
    """`flags` stand for settings. `given` are those other options that the command has."""
    from server.planning.options import Options

    return Options.gather(settings=settings_in(assignments), flags=flags or {}, **given)
