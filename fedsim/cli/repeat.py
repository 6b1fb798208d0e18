"""The command `fedsim repeat`."""

import sys
from functools import partial
from typing import Annotated

from typer import Argument, Option

from fedsim.cli import options as shared


def repeat(
    source: Annotated[
        str | None,
        Argument(metavar="[RUN|FILE]", help="A run (default: the latest), or its JSON report."),
    ] = None,
    data: shared.DataOption = None,
    demo: shared.DemoOption = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=PATH", help="Where a file has moved, as backbone.name=DIR."),
    ] = None,
    device: shared.DeviceOption = "auto",
    workspace: shared.WorkspaceOption = None,
    cache: shared.CacheOption = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Do a run again from its record, and say whether the results are the same."""
    from fedsim.settings.files import parse_assignment
    from server.planning.options import Options
    from server.runs import repeat as repeating
    from server.store.workspace import Workspace
    from server.terminal.running import show_run

    now = Options.gather(
        data=data,
        demo=demo,
        preset=None,
        config=None,
        flags={},
        settings=dict(map(parse_assignment, assignments or [])),
        cache=cache,
    )
    store = Workspace(workspace)
    record, options = repeating.read_record(store, source, now)
    carry_out = partial(repeating.repeat, store, record, options, device)
    print(repeating.verdict(record, show_run(store, carry_out, as_json=as_json)), file=sys.stderr)
