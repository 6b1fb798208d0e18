"""Show a run as it goes, then its report; or how to resume it, if it stops."""

import sys
from collections.abc import Callable

from fedsim.hosting.console import print_json
from server.errors import DivergedError
from server.progress import Listener
from server.reporting.reports import Report, build_report
from server.reporting.wording import command_line
from server.store.workspace import Workspace
from server.terminal.progress import ProgressDisplay
from server.terminal.tables import print_report


def show_run(store: Workspace, carry_out: Callable[[Listener], str], *, as_json: bool) -> Report:
    """`carry_out` does the run and returns its id."""
    display = ProgressDisplay()
    try:
        with display:
            run_id = carry_out(display)
    except BaseException as error:
        if display.run_id in store.run_ids() and not isinstance(error, DivergedError):
            hint = f"To resume: {command_line(store, 'run', '--resume', str(display.run_id))}"
            if isinstance(error, KeyboardInterrupt):
                print(f"Interrupted. {hint}", file=sys.stderr)
            error.add_note(f"Finished steps are kept. {hint}")
        raise
    report = build_report(store, run_id)
    if as_json:
        print_json(report)
    else:
        print_report(report, store)
    return report
