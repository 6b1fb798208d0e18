"""Options that several commands share, and what they say together."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from server.planning.options import Options
    from server.runs.launch import Launcher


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
DataOption = Annotated[Path | None, Option(metavar="DIR", help=FEDERATION)]
DemoOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Synthetic: lesions (default), lesion-masks, lesion-findings, lesion-grades, "
        "lesion-views, cyst-3d.",
    ),
]
TaskOption = Annotated[
    str | None,
    Option(metavar="NAME", help="classification (default), multilabel, ordinal, segmentation."),
]
PresetOption = Annotated[str | None, Option(metavar="NAME", help="default, quick or paper.")]
SetOption = Annotated[list[str] | None, set_option("A setting, such as train.epochs=2.")]
ConfigOption = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.")]
CacheOption = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where sites keep features. Default: FEDSIM_CACHE, or yours."),
]
MovedDataOption = Annotated[
    Path | None, Option(metavar="DIR", help="The federation, if it has moved.")
]
MovedCacheOption = Annotated[
    Path | None, Option(metavar="DIR", help="The sites' cache, if it has moved.")
]
MovedSuperlinkOption = Annotated[
    str | None, Option(metavar="ADDR", help="The SuperLink, if it has moved.")
]


def settings_in(assignments: list[str] | None) -> dict[str, Any]:
    from fedsim.settings.files import parse_assignment

    return dict(map(parse_assignment, assignments or []))


def gather(assignments: list[str] | None = None, **given: Any) -> "Options":
    """`given` are the command's other options, as `Options.gather` takes them."""
    from server.planning.options import Options

    return Options.gather(settings_in(assignments), **given)


def launch(
    carry_out: Callable[["Launcher"], str],
    workspace: Path | None,
    device: str,
    as_json: bool,
    track: str | None = None,
) -> dict[str, Any]:
    from server.runs.launch import Launcher
    from server.store import Workspace
    from server.terminal.progress import show_run

    store = Workspace(workspace)
    return show_run(
        store, lambda bar: carry_out(Launcher(store, device, bar, track=track)), as_json=as_json
    )
