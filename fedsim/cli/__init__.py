"""The `fedsim` command.

A command is a plain function, named in a table. Its parameters are its options, and its
docstring is its help. It has a room of `server`, `sites` or `dashboard` do the work, and prints. It
imports that room only when it is called. Its twin for Python is a function of `fedsim.api`.
"""

import atexit
import gc
from typing import Annotated

from typer import Context, Exit, Option

import fedsim
from fedsim.cli.commands import data, deploy, lineage, models, results, site, studies, training
from fedsim.cli.commands.oversight import auditing, erasing
from fedsim.cli.program import Commands, group, run_to_exit

__all__ = ["commands", "main", "program"]

_RUNS: Commands = {"delete": results.delete}
_DEPLOY: Commands = {
    "compose": deploy.compose,
    "init": deploy.init,
    "add": deploy.add,
    "remove": deploy.remove,
    "serve": deploy.serve,
    "status": deploy.status,
}
_SITE: Commands = {"serve": site.serve, "ledger": site.ledger, "key": site.key}
_COMMANDS: Commands = {
    **training.COMMANDS,
    **studies.COMMANDS,
    **data.COMMANDS,
    **models.COMMANDS,
    **lineage.COMMANDS,
    "erase": erasing.erase,
    "report": results.report,
    "audit": auditing.audit,
    "dashboard": results.dashboard,
    "runs": group(_RUNS, "List the runs in a workspace, or delete one.", results.runs),
    "deploy": group(_DEPLOY, "Run a federation in containers, or across real hospitals."),
    "site": group(_SITE, "Join a federation as one hospital."),
}


def _root(
    context: Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    if version or context.invoked_subcommand is None:
        print(f"fedsim {fedsim.__version__}" if version else context.get_help())
        raise Exit


def main() -> None:
    # Python would spend seconds looking for cycles among torch's objects, as they load and at exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    about = "Hospitals teach one imaging model in turn, without sharing or keeping images."
    run_to_exit(group(_COMMANDS, about, _root))
