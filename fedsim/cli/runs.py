"""The commands `fedsim runs` and `fedsim runs delete`."""

import sys
from typing import Annotated

from typer import Argument, Context, Option

from fedsim.cli.exits import new_app
from fedsim.cli.options import JsonOption, WorkspaceOption
from fedsim.errors import InputError, first_few

app = new_app("List the runs in a workspace, or delete one.")


@app.callback(invoke_without_command=True)
def runs(context: Context, workspace: WorkspaceOption = None, as_json: JsonOption = False) -> None:
    context.obj = workspace
    if context.invoked_subcommand:
        return
    from fedsim.hosting.console import print_json
    from server.reporting.reports import list_runs
    from server.store.workspace import Workspace
    from server.terminal.run_list import print_runs

    store = Workspace(workspace)
    if as_json:
        print_json(list_runs(store))
    else:
        print_runs(list_runs(store), store)


@app.command()
def delete(
    context: Context,
    run_id: Annotated[str, Argument(metavar="RUN", help="As 'fedsim runs' lists it.")],
    yes: Annotated[bool, Option("--yes", help="Do not ask first.")] = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Remove a run for good: its model, its scores and all that the sites sent."""
    from server.embedded import forget_run
    from server.planning.options import Options
    from server.store.workspace import Workspace

    store = Workspace(workspace or context.obj)
    run = store.load(store.find(run_id))
    if store.has_files_elsewhere(run.id):
        raise InputError(
            f"The files of run {run.id} are not in {store.folder}. Give --workspace the folder "
            f"that has them; or, if they are lost, make the folder {store.run_folder(run.id)}."
        )
    options = Options.model_validate(run.options)
    sites = ", ".join(site.name for site in run.sites) or "no site yet"
    saved = run.settings.get("save_case_scores") and not options.deployment
    question = f"Delete run {run.id} ({sites}){' and its saved case scores' if saved else ''}"
    if not (yes or _confirmed(f"{question} for good?")):
        raise InputError(f"Run {run.id} was not deleted. Answer y, or give --yes.")
    with store.claim(run.id):
        forget_run(run.id, options.cache)  # First: a run left on record can be deleted again.
        store.delete(run.id)
    print(
        f"Run {run.id} is deleted. Its exports are not. Nor are the features and splits in the "
        "sites' caches, which 'fedsim cache --erase-patient-data' erases."
    )
    if options.superlink:
        print("It ran on a SuperLink, so each site may still have its list of cases and scores.")
    if heirs := store.children(run.id):
        print(f"Runs that were made from it keep their own copy: {first_few(heirs, 20)}.")


def _confirmed(question: str) -> bool:
    print(question, "[y/N]", end=" ", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
