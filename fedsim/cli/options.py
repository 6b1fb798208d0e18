"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

WorkspaceOption = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where runs are kept. Default: FEDSIM_WORKSPACE, or ./fedsim-runs."),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
DataOption = Annotated[
    Path | None, Option(metavar="DIR", help="A federation: one sub-folder for each site.")
]
DemoOption = Annotated[
    str | None,
    Option(metavar="NAME", help="Synthetic: lesions (default), lesion-masks, cyst-3d."),
]
TaskOption = Annotated[
    str | None, Option(metavar="NAME", help="classification (default) or segmentation.")
]
PresetOption = Annotated[str | None, Option(metavar="NAME", help="default or paper.")]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting, such as train.epochs=2. Repeatable."),
]
ConfigOption = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.")]
CacheOption = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where sites keep features. Default: FEDSIM_CACHE, or yours."),
]
DeviceOption = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
