"""The `fedsim check` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedsim.errors import InputError


def check(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="A federation: one sub-folder for each site.")
    ],
    task: Annotated[
        str | None,
        Option(metavar="NAME", help="classification, or segmentation to read the masks."),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting, as for fedsim run. Repeatable."),
    ] = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="The run's cache, which remembers earlier splits.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what each site holds, and every problem, before any training."""
    from rich.text import Text

    from fedsim.hosting.console import plain_console, print_json
    from fedsim.settings.files import anchor_backbone, parse_assignment
    from sites.check.federation import check_federation
    from sites.check.printing import print_findings

    given = anchor_backbone(dict(map(parse_assignment, assignments or [])), Path())
    given |= {"task": task} if task else {}
    with plain_console(stderr=True).status("") as status:
        findings = check_federation(
            folder, lambda site: status.update(Text(f"Reading {site}")), given, cache
        )
    if as_json:
        print_json(findings.as_json())
    elif findings.sites:
        print_findings(findings)
    if errors := [problem.text for problem in findings.all_problems if problem.stops]:
        more = f" (The first of {len(errors)} errors.)" if errors[1:] else ""
        raise InputError(errors[0] + more)
