"""The `fedsim split` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def split(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="A federation, or the kit of a deployed site.")
    ],
    run: Annotated[
        str | None, Option("--run", metavar="RUN", help="As this run had it. Default: a new run.")
    ] = None,
    site: Annotated[str | None, Option(metavar="NAME", help="Only this site.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting, such as seed=1. Repeatable."),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="A kit's images. Default: as in site.toml.")
    ] = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="The run's cache, which remembers the splits.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of CSV.")] = False,
) -> None:
    """List which cases train, validate and test. It names patients: keep it at the hospital."""
    from fedsim.hosting.console import print_json
    from fedsim.io.spreadsheets import to_csv
    from fedsim.settings.files import parse_assignment
    from sites.check.splits import COLUMNS, split_rows

    given = dict(map(parse_assignment, assignments or []))
    rows = split_rows(folder, run=run, site=site, given=given, data=data, cache=cache)
    if as_json:
        print_json([dict(zip(COLUMNS, row, strict=True)) for row in rows])
    else:
        print(to_csv(COLUMNS, rows).replace("\r\n", "\n"), end="")
