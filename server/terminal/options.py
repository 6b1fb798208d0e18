"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

WorkspaceOption = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where runs are kept. Default: FEDSIM_WORKSPACE, or ./fedsim-runs."),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
